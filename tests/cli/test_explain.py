import argparse
import json
from dataclasses import replace

import pytest
import torch

import fused_moe
from fused_moe.bench.presets import PRESETS
from fused_moe.cli import main as cli
from fused_moe.cli.arguments import add_shape_arguments, shapes_from
from fused_moe.config import tables
from fused_moe.config.config import CARDS, Tile
from fused_moe.config.heuristics import heuristic
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from tests.support import cases

CARD, SHAPE = CARDS["h100"], PRESETS["olmoe"]


def parse(*argv):
    parser = argparse.ArgumentParser()
    add_shape_arguments(parser)
    return shapes_from(parser.parse_args(argv))


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")

    def run(line, status=0):
        assert cli.main(["explain", *line.split()]) == status
        return "".join(capsys.readouterr())

    return run


def test_shapes_come_from_presets_sizes_and_configs(tmp_path):
    assert parse("Mixtral", "--dtype", "float16") == {"Mixtral": Shape(4096, 14336, 8, 2, "float16")}
    sizes = "--hidden 96 --width 40 --experts 6 --top-k 3 --shared-width 8"
    assert parse(*sizes.split()) == {"96x40x6x3": Shape(96, 40, 6, 3, "bfloat16", 8)}
    config = {
        "model_type": "mixtral",
        "hidden_size": 128,
        "intermediate_size": 48,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "dtype": "float16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = parse(str(tmp_path), str(tmp_path / "config.json"))
    assert list(found.values()) == [Shape(128, 48, 8, 2, "float16")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("qwen3", "'qwen3' is no file.*qwen3-30b"),
        ("--hidden 64", "also need --width, --experts, --top-k"),
        ("tiny --hidden 64", "not both"),
        ("--hidden 0 --width 8 --experts 4 --top-k 2", "hidden must be a positive"),
        ("--hidden 8 --width 8 --experts 4 --top-k 5", "top_k must be at most 4"),
        ("--hidden 8 --width 8 --experts 2000 --top-k 2", "experts must be at most 1024"),
        ("tiny --shared-width -1", "shared_width"),
        ("", "name a model"),
    ],
)
def test_a_bad_shape_names_its_cause(line, message):
    with pytest.raises(ValueError, match=message):
        parse(*line.split())


def test_it_says_why_the_kernel_declines(explain, monkeypatch):
    report = explain("tiny --device cpu")
    assert "backend: torch\ndeclined: triton, because the tensors are on cpu" in report
    monkeypatch.setenv("FUSED_MOE_BACKEND", "torch")
    assert "because the torch backend is forced" in explain("tiny --device cpu")


@pytest.mark.interpreter
def test_it_shows_the_interpreter(explain, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_BACKEND", "triton")
    report = explain("tiny --tokens 1 --device cpu")
    assert "card: Triton interpreter" in report
    assert "backend: triton" in report


def test_it_names_the_origin_of_each_config(explain):
    path = tables.search_paths(CARD, SHAPE)[0]
    for tokens in (1, 2, 4, 8):
        tables.store(path, CARD, SHAPE, tokens, replace(heuristic(CARD, SHAPE, 8), group=7), {})
    lines = explain("olmoe --card H100 --tokens 1 3 8 100000").splitlines()
    assert [line for line in lines if line.startswith("tokens")] == [
        f"tokens 1: from {path}",
        f"tokens 3-8: from {path}",
        "tokens 4097 and up: from the heuristic",
    ]
    assert sum("group=7" in line for line in lines) == 2


def test_it_names_a_damaged_table_once(explain):
    path = tables.search_paths(CARD, SHAPE)[0]
    path.write_text("{")
    assert explain("olmoe --card h100").count(f"ignores {path}: it is not valid JSON") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tokens 0", "--tokens must be from 1"),
        ("--device gpu", "--device"),
        ("--device cuda:99", "no cuda:99"),
    ],
)
def test_bad_arguments_get_one_line(explain, line, message):
    report = explain(line, status=2)
    assert message in report
    assert report.count("\n") == 1


def test_the_command_has_a_version(capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"fused-moe": "7.1"}.get)
    with pytest.raises(SystemExit) as stop:
        cli.main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, "fused-moe 7.1\n")


TUNED = replace(cases.FEW, woven=True, direct=True, tma=True, router=Tile(16, 64, 2))


def paired(router, gate, up, down, **options):
    return fused_moe.MoE(router, *torch.stack((gate, up)), down, 2, **options)


def adapted(*tensors):
    layer = paired(*tensors)
    layer.add_lora(4)
    return layer


@pytest.mark.parametrize(
    ("build", "reasons"),
    [
        (paired, []),
        (
            lambda *tensors: fused_moe.MoE(*tensors, 2),
            ["woven=true, because gate and up are not cut"],
        ),
        (lambda router, *rest: paired(router.float(), *rest), ["router=16x64/2, because an fp32 router"]),
        (
            lambda *tensors: paired(*tensors[:3], tensors[3].mT.contiguous().mT),
            ["direct=true, because down is transposed"],
        ),
        (adapted, ["programs=1, because the adapters' items"]),
    ],
)
def test_a_layer_is_explained_with_what_it_cannot_use_of_its_config(build, reasons):
    with registry.override(config=TUNED):
        report = build(*cases.weights(dtype=torch.bfloat16)).explain(1, card="h100")
    shown = report.partition("from override")[2].partition("  not ")[0].split()
    assert shown and not any(reason.split(",")[0] in shown for reason in reasons)
    changes = [line.removeprefix("  not ") for line in report.splitlines() if line.startswith("  not ")]
    assert len(changes) == len(reasons) and all(map(str.startswith, changes, reasons))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"gate_up": Tile(32, 16, 2)}, "adapters"), ({"few": False, "direct": False}, "low-rank factors")],
)
def test_tiles_that_an_adapter_keeps_apart_are_explained(changes, reason):
    with registry.override(config=replace(TUNED, programs=2, **changes)):
        report = adapted(*cases.weights(dtype=torch.bfloat16)).explain(1, card="h100")
    assert f"not woven=true, because gate and up have {reason}" in report


def test_batch_invariance_is_explained(explain, tmp_path):
    assert "direct=true" in explain("olmoe --card h100 --tokens 1")
    fused_moe.save(
        paired(*cases.weights(dtype=torch.bfloat16), batch_invariant=True), tmp_path / "a.safetensors"
    )
    for source in ("olmoe --batch-invariant", tmp_path / "a.safetensors"):
        report = explain(f"{source} --card h100 --tokens 1")
        assert "direct=false" in report and "router=64x64/3" in report
        assert "because the layer is batch_invariant" in report


@pytest.mark.parametrize("path", sorted(tables.SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_moved_layer_can_use_all_of_its_shipped_table(path):
    shape = Shape(**json.loads(path.read_text())["shape"])
    options, tensors = plain_call(shape, 1)
    layer = fused_moe.MoE.from_tensors(options, {name: each for name, each in tensors.items() if name != "x"})
    report = layer.half().bfloat16().explain(card="h200")
    assert str(path) in report and "because" not in report
