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
