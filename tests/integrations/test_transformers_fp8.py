"""`patch` on transformers' FP8 modules, loaded by `from_pretrained` from an FP8 block checkpoint.

Their products need a GPU, so the stock classes run on transformers' own dequantiser here.
"""

import copy
import re

import pytest
import torch

from fused_moe.integrations.transformers.patch import patch, unpatch
from tests.support.quantized_files import fp8_twins
from tests.support.tiny_models import HIDDEN, Ops, block_of, error, first, tiny_model, transformers

fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
pytest.importorskip("accelerate")

SHARED = {"shared_expert_intermediate_size": 32}
PROJECTIONS = re.compile(r"experts?\..*weight$")


@pytest.fixture(autouse=True)
def _on_a_cpu(monkeypatch):
    def linear(x, weight, scales, *args, **kwargs):
        return x @ fp8.Fp8Dequantize(None)._dequantize_one(weight, scales, x.dtype).T

    monkeypatch.setattr(fp8, "fp8_linear", linear)
    # Without a GPU, this would switch to dequantising.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)


@pytest.fixture
def pretrained(tmp_path):
    def build(
        model_type="deepseek_v3", skip=(), dtype=torch.float32, block=(16, 16), changes=None, **settings
    ):
        chosen = re.compile(r"\.experts\..*weight$") if "shared_experts" in skip else PROJECTIONS
        with torch.device("cpu"):
            stock = tiny_model(model_type, **changes or {})
            folder, _ = fp8_twins(stock, tmp_path, block, chosen)
            config = transformers.AutoConfig.from_pretrained(folder)
            linears = [name for name, module in stock.named_modules() if isinstance(module, torch.nn.Linear)]
            kept = [name for name in linears if not chosen.search(name + ".weight")]
            config.quantization_config |= {"modules_to_not_convert": kept} | settings
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=config, dtype=dtype, experts_implementation="eager"
            )
        assert block_of(model).experts.down_proj.dtype == torch.float8_e4m3fn
        return model.to(torch.empty(0).device)

    return build


def agree(model, stock, dtype=torch.float32, tolerance=1e-5):
    x = torch.randn(1, 3, model.config.hidden_size, dtype=dtype)  # so few tokens keep their precision
    with torch.no_grad():
        return error(first(block_of(model)(x)), first(block_of(stock)(x))) < tolerance


def patched(stock):
    model = copy.deepcopy(stock)
    assert patch(model)
    return model


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"skip": ["shared_experts"]}),
        ("deepseek_v3", {"scale_fmt": "ue8m0"}),
        ("qwen3_moe", {}),
        ("qwen3_next", {"changes": SHARED}),
        ("glm4_moe", {}),
        ("minimax_m2", {}),
    ],
)
def test_the_patched_block_equals_the_stock_one(model_type, arguments, pretrained, backend):
    stock = pretrained(model_type, **arguments)
    assert agree(patched(stock), stock)


def test_fp8_experts_are_fused_where_the_router_cannot_be(pretrained):
    stock = pretrained()
    block_of(stock).gate.register_forward_hook(lambda *_: None)
    assert patch(model := copy.deepcopy(stock)).experts_only
    assert agree(model, stock)


def test_a_call_is_one_op_on_the_models_own_codes(pretrained):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    stock = pretrained(dtype=torch.bfloat16, block=(128, 128), changes=sizes)
    model, x = patched(stock), torch.randn(1, 3, 128, dtype=torch.bfloat16)
    assert agree(model, stock, torch.bfloat16, 2e-2)
    block = block_of(model)
    with Ops() as ops:
        block(x)
    assert ops.names == ["fused_moe::layer"]
    tensors, names, options, _ = ops.last_arguments
    given = dict(zip(names.split(), tensors, strict=True))
    assert given["gate"].data_ptr() == block.experts.gate_up_proj.data_ptr()
    assert given["shared_down"].data_ptr() == block.shared_experts.down_proj.weight.data_ptr()
    ((warmed, examples, _),) = block.example_calls(3)
    assert warmed == warmed.from_json(options) and warmed.quantize_activations
    assert [(name, each.dtype) for name, each in examples.items()] == [(n, t.dtype) for n, t in given.items()]
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_new_scales_are_seen(scale_fmt, pretrained):
    stock = pretrained(scale_fmt=scale_fmt)
    model = patched(stock)
    with torch.inference_mode():
        assert agree(model, stock)
    twin, before = copy.deepcopy(model), copy.deepcopy(stock)
    for assign in (False, True):
        state = stock.state_dict()
        state |= {name: (2 * each.float()).to(each.dtype) for name, each in state.items() if "_inv" in name}
        replaced = block_of(model).experts.down_proj_scale_inv
        kept = replaced.float().clone()
        stock.load_state_dict(state)
        model.load_state_dict(state, assign=assign)
        assert agree(model, stock)
    assert torch.equal(replaced.float(), kept) and agree(twin, before)
    assert unpatch(model) and agree(model, stock)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_a_write_that_torch_does_not_record_is_seen(scale_fmt, pretrained, backend):
    stock = pretrained(scale_fmt=scale_fmt)
    model = patched(stock)
    assert agree(model, stock)
    for each in (model, stock):
        scales = block_of(each).experts.down_proj_scale_inv
        scales.data.copy_(2.0**20 * scales.float())
    assert agree(model, stock)


def test_loading_a_second_model_leaves_the_first_patched(pretrained):
    stock = pretrained()
    model = patched(stock)
    pretrained("qwen3_moe")  # transformers wraps the forward of FP8Experts again
    assert agree(model, stock)


def test_the_released_block_size_derives_nothing(pretrained, backend):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2}
    stock = pretrained("qwen3_moe", block=(128, 128), changes=sizes)
    model, x = patched(stock), torch.randn(1, 2, 256)
    for _ in range(2):
        with torch.no_grad():
            assert error(block_of(model)(x), block_of(stock)(x)) < 1e-5
        for each in (model, stock):
            block_of(each).experts.down_proj_scale_inv.data.mul_(2)  # which no counter records


def test_an_offloaded_block(pretrained):
    from accelerate import cpu_offload

    stock = pretrained()
    model = patched(stock)
    cpu_offload(block_of(model), "cpu", offload_buffers=True)
    assert block_of(model).experts.down_proj.is_meta and not block_of(model).example_calls(1)
    assert agree(model, stock) and agree(model, stock)


def test_compile_has_no_graph_break(pretrained):
    stock, ids = pretrained("qwen3_moe"), torch.tensor([[3, 4, 5]])
    compiled = torch.compile(patched(stock), fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(compiled(ids).logits, stock(ids).logits) < 1e-4
    torch.compiler.reset()


def test_an_fp8_linear_with_16_bit_weights_ignores_its_scales(pretrained):
    stock = pretrained()
    block_of(stock).shared_experts.up_proj.weight = torch.nn.Parameter(torch.randn(32, HIDDEN))
    assert agree(patched(stock), stock)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("block_size", None, "only scales in blocks"),
        ("block_size", (32, 16), "spans gate and up"),
        ("block_size", (16, 8), r"gate: scales must be \[8, 1, 4\]"),
        ("down_proj", torch.nn.Parameter(torch.ones(8, HIDDEN, 8, dtype=torch.int8), False), "is torch.int8"),
    ],
)
def test_other_quantisation_is_refused(attribute, value, reason, pretrained):
    model = pretrained()
    setattr(block_of(model).experts, attribute, value)
    with pytest.raises(ValueError, match=f"cannot patch .*{reason}"):
        patch(model)
