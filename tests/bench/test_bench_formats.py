"""`--format` in bench, tune and explain."""

import json
from dataclasses import replace

import pytest
import torch

from fused_moe import Shared, dequantize, quantize
from fused_moe.bench import floor, peer_weights, results, weights
from fused_moe.bench.workload import Workload, WrongOutput
from fused_moe.cli import main as cli
from fused_moe.config import tables
from fused_moe.config.config import CARDS, INTERPRETER
from fused_moe.config.heuristics import heuristic
from fused_moe.core.shapes import FORMATS
from fused_moe.core.spec import Shape
from fused_moe.formats.packed import unpack
from fused_moe.tuning import neighbours
from tests.support import oracle

SHAPE = Shape(128, 64, 4, 2, shared_width=32)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "none"])
def test_a_workload_has_the_layers_that_quantize_makes(name, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 3 * 128 * 64)
    shape = replace(SHAPE, format=FORMATS[name])
    workload = Workload(shape, "cpu", most=2)
    (layer, twin), batch = workload.layers, workload.batch(3)
    format, _, rounds = name.partition("-")
    assert layer.spec == quantize(dequantize(layer), format, quantize_activations=bool(rounds)).spec
    assert layer.spec.shape == shape
    assert layer.nbytes == weights.weight_bytes(shape, shape.experts)
    assert layer.up.data_ptr() != twin.up.data_ptr()

    matrices = [unpack(matrix).dequantize() for matrix in layer.matrices.values()]
    x = batch.inputs[0]
    expected = oracle.layer(x, layer.router, *matrices[:3], 2, shared=Shared(*matrices[3:]))["y"]
    assert oracle.error(workload.weights[0].exact(x, 2), expected) < 1e-12
    assert batch.check(workload.layers) < 0.01


def test_only_quantised_activations_loosen_the_check():
    def off_by_5_percent(format, coarse=False):
        workload = Workload(replace(SHAPE, format=format), "cpu", most=1)
        return workload.batch(2).check([lambda x: workload.layers[0](x) * 1.05], coarse)

    assert off_by_5_percent("e4m3-a8") == off_by_5_percent("e4m3", True) == pytest.approx(0.05, abs=0.005)
    with pytest.raises(WrongOutput):
        off_by_5_percent("e4m3")


def test_fp8_peers_get_the_same_weights():
    ours = Workload(Shape(256, 128, 2, 1, format="e4m3"), "cpu", most=1).weights[0]
    gate, up, down = (unpack(matrix).dequantize() for matrix in ours.matrices.values())
    for (codes, scales), expected in zip(
        peer_weights.fp8(ours), (torch.cat((gate, up), 1), down), strict=True
    ):
        assert torch.equal(codes.float() * scales.kron(torch.ones(1, 128, 128)), expected)


def test_bench_counts_packed_bytes_and_races_only_peers_of_the_format(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(floor, "ceilings", lambda device, operands: floor.Ceilings(1e9, 1e9))
    path = tmp_path / "results.json"
    command = ["bench", "tiny", "--tokens", "1", "--device", "cpu", "--json", str(path), "--format"]
    assert cli.main([*command, "int8-a8"]) == 0
    (run,) = results.load(path)
    router, expert = 2 * 4 * 64, 3 * 64 * 32 + 4 * (32 + 32 + 64)
    assert (run.cases[0].weight_bytes, list(run.ceilings)) == (router + 2 * expert, ["int8"])
    assert (list(run.cases[0].results), run.not_raced) == (["fused_moe"], {})
    assert cli.main([*command, "int4", "--peers", "hf-eager"]) == 1
    assert "it does not run this --format" in capsys.readouterr().out


def test_each_format_has_its_own_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(tables.CACHE_VARIABLE, str(tmp_path))
    card, shape = CARDS["h100"], Shape(1024, 512, 32, 8, format="uint4")
    path = tables.search_paths(card, shape)[0]
    tables.store(path, card, shape, 4, heuristic(card, shape, 4), {})
    assert path.name.endswith("_bfloat16_uint4.json")
    for format in ("none", "fp8", "int4"):
        assert cli.main(["explain", "granite-1b", "--card", "h100", "--tokens", "4", "--format", format]) == 0
        assert (f"from {tmp_path}" in capsys.readouterr().out) == (format == "int4")


def test_a_table_that_names_no_format_serves_floats(tmp_path, monkeypatch):
    monkeypatch.setenv(tables.CACHE_VARIABLE, str(tmp_path))
    card, path = CARDS["h100"], tmp_path / "nvidia-h100-80gb-hbm3-132sm_H128-I64-E4-k2-S32_bfloat16.json"
    tables.store(path, card, SHAPE, 4, config := heuristic(card, SHAPE, 4), {})
    table = json.loads(path.read_text())
    del table["shape"]["format"]
    path.write_text(json.dumps(table))
    assert tables.lookup(card, SHAPE, 4) == (config, path)


def test_the_tuner_flips_slices_and_eight_bits_but_spares_a_few_tokens():
    card, shape = CARDS["h100"], Shape(2048, 768, 128, 8, format="e4m3-a8")

    def around(config, tokens):
        return dict(neighbours.around(config, card, shape, tokens))

    start = heuristic(card, shape, 64)
    for move, field in (("sliced", "sliced"), ("eight bit", "eight_bit")):
        there = around(start, 64)[move]
        back = around(there, 64)[move]
        assert getattr(there, field) != getattr(back, field) == getattr(start, field)
    assert not any(config.eight_bit for config in around(start, 8).values())


@pytest.mark.interpreter
@pytest.mark.slow
def test_tune_writes_the_table_that_a_quantised_layer_finds(tmp_path, monkeypatch):
    monkeypatch.setenv(tables.CACHE_VARIABLE, str(tmp_path))
    assert cli.main(["tune", "tiny", "--format", "int4", "--tokens", "2", "--candidates", "2"]) == 0
    shape = Workload(Shape(64, 32, 4, 2, format="uint4"), "cpu", most=1).layers[0].spec.shape
    assert tables.lookup(INTERPRETER, shape, 2)[1].parent == tmp_path
