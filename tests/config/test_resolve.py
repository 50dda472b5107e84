"""The config that a call runs suits its tensors."""

from dataclasses import replace

import pytest

from fused_moe.config import lora
from fused_moe.config.config import BUCKETS, CARDS
from fused_moe.config.resolve import resolve
from fused_moe.core.spec import Shape, describe
from tests.support.offline import variant

NARROW = Shape(2048, 128, 512, 10)
GRANITE = Shape(1024, 512, 32, 8)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("shape", "name"), [(replace(NARROW, shared_width=128), "plain"), (NARROW, "adapters, mixed")]
)
def test_a_narrow_layers_unchained_down_items_fit_the_card(card, shape, name):
    for tokens in BUCKETS:
        options, tensors, outputs = variant(name, shape, tokens)
        config = resolve(describe(options, tensors, outputs), tensors, tokens, CARDS[card]).config
        stage = config.down.k * (config.down.n + config.rows) * 2  # weights and tokens, in bfloat16
        assert config.programs * config.down.stages * stage <= CARDS[card].shared, config


@pytest.mark.parametrize(
    ("name", "width", "pitch", "rows"),
    [
        ("plain", 768, 2056, 80),
        ("plain", 772, 2048, 64),
        ("plain", 768, 2049, 64),
        ("adapters", 768, 2048, 64),
    ],
)
def test_tiles_of_80_are_for_aligned_rows_and_codes_alone(name, width, pitch, rows):
    options, tensors, outputs = variant(name, Shape(2048, width, 128, 8, format="uint4"), 1024)
    tensors["x"] = tensors["x"].new_empty(1024, pitch)[:, :2048]
    resolved = resolve(describe(options, tensors, outputs), tensors, 1024, CARDS["h100"])
    assert resolved.chosen.rows == 80 and resolved.config.rows == rows


@pytest.mark.parametrize(
    ("shape", "tokens", "rows", "woven"),
    [(NARROW, 1, 16, True), (GRANITE, 1, 32, False), (GRANITE, 2, 64, True), (GRANITE, 8192, 128, False)],
)
def test_adapters_keep_gate_and_up_woven_in_small_tiles_that_gain_no_fence(shape, tokens, rows, woven):
    options, tensors, outputs = variant("adapters", shape, tokens)
    resolved = resolve(describe(options, tensors, outputs), tensors, tokens, CARDS["h100"])
    assert resolved.chosen.woven
    assert (resolved.config.gate_up.n, resolved.config.woven) == (rows, woven)


@pytest.mark.parametrize("tokens", [1, 2, 3, 8])
def test_the_adapters_first_items_fill_much_of_one_round(tokens):
    options, tensors, outputs = variant("adapters", NARROW, tokens)
    spec, card = describe(options, tensors, outputs), CARDS["h100"]
    config = resolve(spec, tensors, tokens, card).config
    items = tokens * NARROW.top_k * lora.shrinks(spec, config, "up", tokens)
    assert 0.4 * card.sms < items <= card.sms
