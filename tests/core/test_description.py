"""The options' stored form, and what follows from their declarations and from the table of roles."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_moe import Activation, Groups, MoE
from fused_moe.core.options import Options
from fused_moe.core.roles import ROLES
from tests.support import adapted, cases

numbers = st.one_of(st.floats(0.01, 1), st.just(1), st.just(True), st.just(np.float64(0.5)))
flags = st.sampled_from([True, False, 0, 1])
options = st.builds(
    Options,
    st.integers(1, 16),
    renormalize=flags,
    scale=numbers,
    groups=st.none() | st.just(Groups(4, 2, 2)),
    activation=st.builds(Activation, limit=st.none() | numbers, clamp_after=flags),
    residual=st.none() | numbers,
    prune_below=numbers,
    batch_invariant=flags,
)


@given(options)
def test_options_survive_their_text(options):
    assert Options.from_json(options.to_json()) == options


def test_a_text_may_hold_numbers_and_flags_as_users_typed_them():
    text = json.dumps({"top_k": 2, "renormalize": 0, "scale": 2, "residual": True, "groups": None})
    assert Options.from_json(text) == Options(2, renormalize=False, scale=2.0, residual=1.0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"novelty": 1}, "has no 'novelty'"),
        ({"activation": {"beta": 2}}, "has no 'beta'"),
        ({"scale": [2]}, r"\$.scale"),
        ({"groups": {"count": 2}}, "keep"),
        ({"top_k": 17}, "top_k must be at most 16"),
        ({"capacity_factor": 1, "batch_invariant": True}, "cannot go with batch_invariant"),
    ],
)
def test_a_bad_text_names_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Options.from_json(json.dumps({"top_k": 2} | fields))


@pytest.mark.parametrize("text", ["", "[]", "{", "null"])
def test_a_text_of_something_else_is_refused(text):
    with pytest.raises(ValueError, match="invalid options"):
        Options.from_json(text)


@pytest.mark.parametrize("name", ["prune_bellow", "formats", "norm_epsilon", "identities_elsewhere"])
def test_a_layer_takes_no_other_keyword(name):
    with pytest.raises(TypeError, match=name):
        MoE(*cases.weights(), 2, **{name: 1})


def test_only_controls_can_be_set():
    layer = MoE(*cases.weights(), 2)
    before = layer.options
    assert layer.set_controls(prune_below=0.5).options == dataclasses.replace(before, prune_below=0.5)
    with pytest.raises(ValueError, match="a routing control must be one of"):
        layer.set_controls(score="sigmoid")


def test_the_roles_give_the_shapes_of_a_real_layer():
    layer = adapted.with_factors(MoE(*cases.weights(48, 24, 8), 2, **cases.every_option(48, 24, 8)))
    sizes = {"H": 48, "I": 24, "E": 8, "R": 8, "1": 1}
    for name, tensor in layer.tensors.items():
        for axis, size in zip(ROLES[name].axes, tensor.shape, strict=True):
            assert sizes.setdefault(axis, size) == size, name


def test_a_name_given_twice_is_refused():
    layer, x = MoE(*cases.weights(), 2), torch.randn(1, 64)
    names = " ".join(["x", "x", *layer.tensors])
    with pytest.raises(ValueError, match="each tensor once"):
        torch.ops.fused_moe.layer([x, x, *layer.tensors.values()], names, layer.options.to_json(), "y")
