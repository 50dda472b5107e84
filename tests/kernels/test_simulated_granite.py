"""From a checkpoint to the PTX of an H200: a loaded layer runs the config of its table, and is right."""

import json
from dataclasses import astuple, fields
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

import fused_moe
from fused_moe.bench.presets import PRESETS
from fused_moe.config import config as configs
from fused_moe.config import tables
from fused_moe.core.spec import Shape
from tests.gpusim import simulated
from tests.support import cases, oracle

pytestmark = pytest.mark.simulator

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
H200 = configs.CARDS["h200"]
TABLE = tables.SHIPPED / tables.file_name(H200, PRESETS["granite-1b"])
STORED = [
    f"model.layers.12.block_sparse_moe.{name}.weight"
    for name in ("router.layer", "input_linear", "output_linear")
]


def entry(tokens):
    return tables.parse_config(json.loads(TABLE.read_bytes())["buckets"][str(tokens)]["config"])


def compiled_config(run):
    """A config's fields, read from the kernel that ran."""
    arguments, metadata = run.code.arguments, run.code.metadata
    plain = {"rows": "block_m", "router_rows": "router_m", "group": "group_m", "ahead": "draw_ahead"}
    plain |= {"router_split": "router_split", "prefetch": "prefetch"}
    return {
        **{name: arguments[f"tiling.{field}"] for name, field in plain.items()},
        **{
            name: tuple(arguments[f"tiling.{name}.{part}"] for part in ("n", "k", "stages"))
            for name in ("gate_up", "down", "router")
        },
        "few": bool(arguments["tiling.few_tokens"]),
        "direct": bool(arguments["tiling.direct_n"]),
        "woven": bool(arguments["layer.routed.gate_to_up"]),
        "tma": any(each.name[:4] == ["cp", "async", "bulk", "tensor"] for each in run.executed),
        "warps": metadata.num_warps,
        "pdl": metadata.launch_pdl,
    }


def check(layer, checkpoint, x):
    """The oracle reads the checkpoint for itself."""
    with simulated("h200", jitter_ns=200) as gpu, torch.no_grad():
        y = layer(x)
    with safe_open(checkpoint, "pt") as file:
        router, gate_up, down = map(file.get_tensor, STORED)
    error = oracle.error(y, oracle.layer(x, router, *gate_up.chunk(2, 1), down, 8)["y"])
    print(f"{len(x)} tokens: the worst row is {error:.2e} from float64")
    assert error < 1e-2, error

    (run,), named = gpu.runs, entry(len(x))
    assert run.code.metadata.target.arch == 90 and run.programs <= H200.sms * named.programs
    expected = {field.name: value for field, value in zip(fields(named), astuple(named), strict=True)}
    wrong = {name: ran for name, ran in compiled_config(run).items() if ran != expected[name]}
    assert not wrong, f"the kernel has {wrong}, and the table {named}"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tokens", [4, 16, 256])
def test_layer_12_of_granite_runs_its_tables_config_on_an_h200(tokens):
    checkpoint = hf_hub_download(GRANITE, "model.safetensors")
    with safe_open(checkpoint, "pt") as file:
        gains = file.get_tensor("model.layers.12.post_attention_layernorm.weight")
    check(fused_moe.load(GRANITE, layer=12), checkpoint, torch.randn(tokens, len(gains)).bfloat16() * gains)


@pytest.mark.parametrize("tokens", [4])
def test_a_small_checkpoint_runs_its_tables_config_on_an_h200(tmp_path, tokens):
    """A layer in Granite's layout, whose table has Granite's entry."""
    settings = {"model_type": "granitemoe", "hidden_size": 1024, "intermediate_size": 128}
    settings |= {"num_local_experts": 16, "num_experts_per_tok": 8, "num_hidden_layers": 13}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"hidden_act": "silu"}))
    router, gate, up, down = cases.weights(1024, 128, 16, torch.bfloat16)
    checkpoint, shape = tmp_path / "model.safetensors", Shape(1024, 128, 16, 8)
    save_file(dict(zip(STORED, (router, torch.cat((gate, up), 1), down), strict=True)), checkpoint)
    assert entry(tokens).woven
    tables.store(tmp_path / tables.file_name(H200, shape), H200, shape, tokens, entry(tokens), {})
    with mock.patch.dict("os.environ", FUSED_MOE_CACHE=str(tmp_path)):
        check(fused_moe.load(tmp_path, layer=12), checkpoint, torch.randn(tokens, 1024).bfloat16())
