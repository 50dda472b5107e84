"""A real model, from the hub (2.7 GB)."""

import copy

import pytest
import torch

import fused_moe
from fused_moe.config.config import Config, Tile
from fused_moe.runtime.registry import override
from tests.support import cases, oracle
from tests.support.granite import GRANITE, TEXT
from tests.support.tiny_models import block_of, decoder_layer, error, transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's time goes by the number of tiles, not by their size.
WIDE_TILES = Config(False, 128, Tile(256, 128, 1), Tile(256, 256, 1), Tile(32, 256, 1), router_rows=64)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def stock():
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, experts_implementation="eager")
    return model.to(DEVICE).requires_grad_(False)


@pytest.fixture(scope="module")
def ids():
    return transformers.AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids.to(DEVICE)


@pytest.fixture(scope="module")
def observed(stock, ids):
    """The stock loss, and what goes into layer 12's second norm."""
    seen = []
    norm = decoder_layer(stock, 12).post_attention_layernorm
    with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        return stock(ids, labels=ids).loss.item(), seen[0]


@pytest.mark.parametrize("way", ["patch", "experts_implementation"])
def test_the_loss_stays_within_half_a_percent(stock, ids, observed, way):
    try:
        if way == "patch":
            assert fused_moe.patch(stock) == 24
        else:
            stock.set_experts_implementation("fused_moe")
        loss = stock(ids, labels=ids).loss.item()
    finally:
        fused_moe.unpatch(stock)
        stock.set_experts_implementation("eager")
    print(f"{ids.numel()} tokens: stock {observed[0]:.4f}, {way} {loss:.4f}")
    assert loss == pytest.approx(observed[0], rel=0.005)


@pytest.mark.interpreter
def test_the_loss_through_the_interpreted_kernel(stock, ids, observed, kernel):
    with override(config=WIDE_TILES):
        test_the_loss_stays_within_half_a_percent(stock, ids, observed, "patch")


def check_layer_12(stock, x):
    """Against the stock block in fp32, which leaves the routes free of bf16's ties."""
    decoder, layer = decoder_layer(stock, 12), fused_moe.load(GRANITE, layer=12, block=True, device=DEVICE)
    y, normed = layer(x, outputs=["normed"])
    assert error(normed, decoder.post_attention_layernorm(x)) < 5e-3
    expected = copy.deepcopy(block_of(stock, 12)).float()(normed.float())
    assert error(fused_moe.load(GRANITE, layer=12, device=DEVICE)(normed), expected) < 1e-2
    assert error(y, x + 0.22 * expected) < 5e-3


def test_load(stock, observed):
    check_layer_12(stock, observed[1])


def test_load_through_the_kernel(stock, observed, kernel):
    check_layer_12(stock, observed[1][:, 5:7])


@pytest.mark.parametrize("tokens", [1, 4, 12])
def test_layer_12_in_one_launch_against_float64(stock, observed, kernel, tokens):
    x = decoder_layer(stock, 12).post_attention_layernorm(observed[1])[0, :tokens]
    layer = fused_moe.load(GRANITE, layer=12, device=DEVICE)
    parameters = (layer.router, layer.gate, layer.up, layer.down)
    with fused_moe.timeline.record() as timeline:
        y = torch.ops.fused_moe.moe(x, *parameters, 8)
    assert {span.launch for span in timeline.spans()} == {0}
    expected = oracle.layer(x, *parameters, 8)["y"]
    print(f"{tokens} tokens: the worst row is {oracle.error(y, expected):.2e} from float64")
    cases.assert_close(y, expected)
