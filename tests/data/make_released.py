"""Writes the files in released/. Run it with the source of release d202e17 on PYTHONPATH.

The times in them are made up, except for the results, which are of a tiny layer on a CPU.
"""

from dataclasses import replace
from pathlib import Path

import torch

from fused_moe import cli, config, tables
from fused_moe.heuristics import heuristic
from fused_moe.parallel import Placement, Recording, save_placements
from fused_moe.shapes import PRESETS
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Trial, kernel_for

FOLDER = Path(__file__).with_name("released")

card, shape = config.CARDS["h100"], PRESETS["qwen3-30b"]
default = heuristic(card, shape, 64)
tuned = replace(default, group=7)
notes = {
    "measured": {"us": 80.5, "default_us": 100.0, "triton": "3.6.0", "date": "2027-01-01"},
    "gains": {"larger group": 0.195, "pdl: on": "hung for 20 s"},
}
tables.store(FOLDER / "table.json", card, shape, 64, tuned, notes)
tables.store(FOLDER / "table.json", card, shape, 1, heuristic(card, shape, 1), {})
(FOLDER / ".lock").unlink(missing_ok=True)

journal = Journal(FOLDER / "table.json")
journal.discard()
journal.timed(Trial(64, default, "default", None, 100.0))
journal.timed(Trial(64, tuned, "merge", default, 80.5))
journal.failed(kernel_for(replace(default, group=9), 64), "hung for 20 s")

save_placements([Placement([[2, 0], [1, 0]], nodes=2)], FOLDER / "placement.json")
Recording.from_routes(torch.tensor([[[0, 1], [2, 0]]])).save(FOLDER / "recording.safetensors")
cli.main(["bench", "tiny:int4", "--tokens", "2", "--lora", "4", "--json", str(FOLDER / "results.json")])
