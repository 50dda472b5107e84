"""Each format through vLLM's own methods and weight loaders, against a float64 layer."""

import pytest
import torch

from tests.support import oracle
from tests.support.served import FORMATS, draw_experts, held_bytes, launches, mxfp4
from tests.support.vllm_host import (  # noqa: F401
    NO_MODEL,
    build,
    engine,
    finish,
    load,
    quantization,
    run,
    vllm_started,
)

pytestmark = [pytest.mark.slow, pytest.mark.interpreter, pytest.mark.usefixtures("kernel")]
E, H, WIDTH = 4, 128, 128


def layer_of(format, rank=0, width=WIDTH, **arguments):
    return build(
        E, 2, H, width, rank, quant_config=quantization(format), params_dtype=torch.float16, **arguments
    )


def inputs(tokens=3):
    return torch.randn(tokens, H).half(), torch.randn(tokens, E).half()


@pytest.mark.parametrize("format", FORMATS)
def test_two_tensor_parallel_ranks_add_up_and_hold_no_second_copy(format):
    experts, (x, logits), total = draw_experts(format, E, H, 2 * WIDTH), inputs(), 0
    for rank in range(2):
        with engine() as config:
            runner = layer_of(format, rank, 2 * WIDTH, tp_size=2, reduce_results=False)
            allocated = held_bytes(runner)
            total += run(config, load(runner, experts.tensors), x, logits).float()
        # A row's gain and its zeros weigh this much only in matrices as narrow as these.
        assert (
            held_bytes(runner) <= (1 if "fp8" in format or format in ("float", "int8") else 1.17) * allocated
        )
    assert experts.error(total, x, logits=logits) < 5e-3


def test_a_slice_that_cuts_through_fp8_blocks():
    experts, (x, logits), total = draw_experts("fp8 blocks", E, H, 384), inputs(), 0
    for rank in range(4):
        with engine() as config:
            runner = layer_of("fp8 blocks", rank, 384, tp_size=4, reduce_results=False)
            total += run(config, load(runner, experts.tensors), x, logits).float()
    assert experts.error(total, x, logits=logits) < 5e-3


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("format", ["float", "fp8 blocks", "awq", "ct mxfp4", "ct nvfp4"])
def test_a_reload_lands_where_a_cuda_graph_reads(format, mode, monkeypatch):
    from vllm.model_executor.model_loader import reload
    from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

    def addresses(experts):
        with launches() as seen:
            assert experts.error(run(config, runner, x, logits), x, logits=logits) < 5e-3
        return {name: tensor.data_ptr() for name, tensor in seen[0][1].items() if name != "valid"}

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    (first, second), (x, logits) = (draw_experts(format, E, H, WIDTH) for _ in range(2)), inputs()
    with engine() as config:
        runner = layer_of(format)
        reload.record_metadata_for_reloading(runner)
        load(runner, first.tensors)
        before, held = addresses(first), held_bytes(runner)
        start_reload(runner)
        list(runner.load_weights(second.tensors.items()))
        finish_reload(runner, NO_MODEL, torch.device("cpu"))
        assert addresses(second) == before and held_bytes(runner) == held


def test_gpt_oss_mxfp4_with_its_padding_on_two_ranks():
    """96 columns make slices of 64 and 32, which vLLM pads to 128, and the hidden size from 160 to 256."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    from fused_moe import Activation, Biases

    hidden, width, total = 160, 96, 0
    stacks = {
        "w13": [mxfp4(2 * width, hidden) for _ in range(E)],
        "w2": [mxfp4(hidden, width) for _ in range(E)],
    }
    biases = {"w13": torch.randn(E, 2 * width).bfloat16(), "w2": torch.randn(E, hidden).bfloat16()}
    x, logits = 4 * torch.randn(3, hidden).half(), torch.randn(3, E).half()
    for rank, columns in enumerate((range(64), range(64, 96))):
        with engine() as config:
            settings = {"activation": "swigluoai", "has_bias": True, "params_dtype": torch.float16}
            method = get_quantization_config("gpt_oss_mxfp4").from_config({"quant_method": "mxfp4"})
            runner = build(
                E, 2, hidden, width, rank, tp_size=2, reduce_results=False, quant_config=method, **settings
            )
            layer, rows = runner.routed_experts, slice(2 * columns.start, 2 * columns.stop)
            assert layer.w2_weight.shape == (E, 256, 64)
            pieces = {"w13_bias": biases["w13"][:, rows], "w2_bias": biases["w2"] * (rank == 0)}
            for part, step in {"weight": 2, "weight_scale": 32}.items():
                w13, w2 = (torch.stack([parts[part] for parts, _ in stacks[name]]) for name in stacks)
                pieces |= {
                    f"w13_{part}": w13[:, rows],
                    f"w2_{part}": w2[..., columns.start // step : columns.stop // step],
                }
            for name, piece in pieces.items():  # as vLLM's gpt-oss does
                layer.weight_loader(getattr(layer, name), piece, name, None, None)
            total += run(config, finish(runner), x, logits).float()
    w13, down = (torch.stack([worth for _, worth in stack]) for stack in stacks.values())
    expected = oracle.layer(
        x, None, w13[:, ::2], w13[:, 1::2], down, 2, logits=logits,
        activation=Activation(alpha=1.702, limit=7.0, up_offset=1.0),
        biases=Biases(gate=biases["w13"][:, ::2], up=biases["w13"][:, 1::2], down=biases["w2"]),
    )  # fmt: skip
    assert oracle.error(total, expected["y"]) < 5e-3


def test_fp8_may_quantise_activations_unless_batches_must_not_matter(monkeypatch):
    experts, (x, logits) = draw_experts("ct fp8 channel", E, H, WIDTH), inputs(40)
    with engine() as config, launches() as seen:
        run(config, load(layer_of("ct fp8 channel"), experts.tensors), x[:1], logits[:1])
    assert seen[0][0].options.quantize_activations
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine() as config, launches() as seen:
        runner = load(layer_of("ct fp8 channel"), experts.tensors)
        assert torch.equal(run(config, runner, x, logits)[:1], run(config, runner, x[:1], logits[:1]))
    assert all(spec.options.batch_invariant for spec, _ in seen)


def test_codes_that_would_grow_or_be_repacked_twice_stay_with_vllm():
    with engine(load__load_format="sharded_state"):
        assert "repacked already" in layer_of("awq").outcome.detail and layer_of("int8", 1).outcome.taken
    with engine():
        assert "not whole 16x64 tiles" in layer_of("gptq", width=96).outcome.detail
