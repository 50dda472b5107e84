"""The config that a call runs suits its tensors."""

from dataclasses import replace

import pytest

from fused_moe.config.config import BUCKETS, CARDS
from fused_moe.config.resolve import resolve
from fused_moe.core.spec import Shape, describe
from tests.support.offline import variant

NARROW = Shape(2048, 128, 512, 10)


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
