"""What the tools of a release wrote opens whole. data/make_released.py made the files."""

import json
from dataclasses import asdict
from pathlib import Path

from fused_moe.bench import results
from fused_moe.config import tables
from fused_moe.parallel import Placement, Recording, load_placements
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Search

FOLDER = Path(__file__).parent / "data" / "released"
TABLE = FOLDER / "table.json"


def test_a_table():
    card, shape, entries = tables.read_any(TABLE)
    configs, problems = tables.read_configs(TABLE, card, shape)
    assert not problems and configs.keys() == {1, 64}
    for tokens, entry in json.loads(TABLE.read_bytes())["buckets"].items():
        kept = {name: value for name, value in entry["config"].items() if name not in tables.RETIRED}
        assert kept.items() <= asdict(configs[int(tokens)]).items()
    assert (entries[64].measured.us, entries[64].measured.default_us) == (80.5, 100)
    assert entries[64].gains == {"larger group": 0.195, "pdl: on": "hung for 20 s"}


def test_a_journal():
    card, shape, entries = tables.read_any(TABLE)
    search = Search(card, shape, [64])
    assert Journal(TABLE).replay(search) == 2
    assert search.times(64)[entries[64].config] == 80.5
    assert [(kernel.config.group, why) for kernel, why in search.failures.items()] == [(9, "hung for 20 s")]


def test_results(tmp_path):
    results.save(tmp_path / "again.json", results.load(FOLDER / "results.json"))
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(
        (FOLDER / "results.json").read_bytes()
    )


def test_a_placement_and_a_recording():
    assert load_placements(FOLDER / "placement.json") == [Placement([[2, 0], [1, 0]], nodes=2)]
    recording = Recording.load(FOLDER / "recording.safetensors")
    assert (recording.counts.tolist(), recording.routes.tolist()) == ([[2, 1, 1]], [[[0, 1], [2, 0]]])
