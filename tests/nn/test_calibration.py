"""`quantize` to an average number of bits."""

import copy
import itertools

import numpy as np
import pytest
import torch

import fused_moe
from fused_moe import MoE, load, quantize, save
from fused_moe.formats.allocation import allocate
from fused_moe.formats.compensation import compensated, rounded
from tests.support import cases

H, WIDTH, E = 128, 64, 4


def tokens(count):
    """Like real ones, they lie near a few directions."""
    directions = torch.randn(16, H, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, 16) @ directions / 4 + torch.randn(count, H) / 8


def plain_layer(**options):
    return MoE(*cases.weights(H, WIDTH, E, torch.float32), 2, **options).requires_grad_(False)


def bits_of(layer):
    matrices = layer.matrices.values()
    return 8 * sum(each.nbytes for each in matrices) / sum(each.shape.numel() for each in matrices)


@pytest.mark.parametrize("seed", range(5))
def test_the_widths_are_as_good_as_those_of_a_full_search(seed):
    draw = np.random.default_rng(seed)
    errors = draw.lognormal(-20, 3, (6, 1)) * draw.uniform(0.1, 0.4, (6, 3)).cumprod(1)
    sizes, rows = draw.integers(1, 4, (6, 1)) * np.array([2e6, 3e6, 4e6]), np.arange(6)
    budget = sizes[:, 1].sum()
    fitting = [each for each in itertools.product(range(3), repeat=6) if sizes[rows, each].sum() <= budget]
    chosen = tuple(allocate(errors, sizes, budget))
    assert chosen in fitting
    assert errors[rows, chosen].sum() <= 1.002 * min(errors[rows, each].sum() for each in fitting)


def test_compensation_is_plain_rounding_for_independent_inputs():
    matrices = torch.randn(2, 8, 100)
    for ours, matrix, width in zip(
        compensated(matrices, (3, 8), torch.eye(100)), matrices, (3, 8), strict=True
    ):
        assert torch.equal(ours.dequantize(), rounded(matrix, width).dequantize())


@pytest.mark.parametrize("every_option", [False, True])
def test_at_the_same_size_it_beats_uniform_rounding_on_unseen_tokens(every_option, tmp_path):
    layer = plain_layer(**cases.every_option(H, WIDTH, E, torch.float32) if every_option else {})
    uniform, x = quantize(layer, "int3"), tokens(200)
    mixed = quantize(layer, bits=bits_of(uniform), calibration=tokens(600).split(250))
    assert 0.95 * bits_of(uniform) < bits_of(mixed) <= bits_of(uniform)
    assert (mixed(x) - layer(x)).norm() < 0.75 * (uniform(x) - layer(x)).norm()
    save(mixed, tmp_path / "layer")
    again = load(tmp_path / "layer")
    assert again.options == mixed.options
    torch.testing.assert_close(again.tensors, mixed.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("cause", ["frequency", "routing weight", "reconstruction error"])
def test_the_expert_that_matters_gets_the_bits(cause):
    layer, ids, weights = plain_layer(), torch.arange(400).view(200, 2) % E, torch.ones(200, 2)
    if cause == "frequency":
        ids[10:] = 2
    elif cause == "routing weight":
        weights[ids == 2] = 8
    else:
        layer.down[2] *= 8
    with torch.inference_mode():
        mixed = quantize(layer, bits=3.7, calibration={"x": tokens(200), "ids": ids, "weights": weights})
    for matrix in mixed.matrices.values():
        others = list(matrix.format.widths)
        assert others.pop(2) > max(others)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 2}, "bits must be at least 2.6"),
        ({"bits": float("nan")}, "bits must be a number"),
        ({"calibration": None}, "bits and calibration go together"),
        ({"calibration": []}, "holds no tokens"),
        ({"calibration": ["text"]}, "a batch must be a tensor"),
        ({"calibration": torch.full((2, H), torch.inf)}, "NaN or infinity"),
        ({"format": "int4"}, "either a format or bits"),
        ({"quantize_activations": True}, "needs FP8 or INT8"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        quantize(plain_layer(), **{"bits": 3, "calibration": torch.ones(2, H)} | arguments)


def test_a_model_is_calibrated_on_token_ids_and_saved_exactly(tmp_path):
    pytest.importorskip("transformers")
    from tests.support.whole_models import logits, same_state, wide_model

    model, ids = wide_model().train().requires_grad_(), torch.randint(30, (3, 4, 24))
    stock = copy.deepcopy(model).eval()
    with pytest.raises(ValueError, match="token ids must be from 0"):
        quantize(model, bits=5, calibration=[ids[0] + 10**6])
    with torch.inference_mode():
        quantize(model, bits=6, calibration=[ids[0], {"input_ids": ids[1], "attention_mask": ids[2] > 2}])
    assert model.training and model.get_input_embeddings().weight.requires_grad
    coarse = quantize(copy.deepcopy(stock), "int3")
    assert 0 < (logits(model.eval()) - logits(stock)).norm() < (logits(coarse) - logits(stock)).norm()
    model.save_pretrained(tmp_path)
    again = fused_moe.from_pretrained(tmp_path)
    assert same_state(again, model) and torch.equal(logits(again), logits(model))
