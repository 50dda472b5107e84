import codecs
import json
import multiprocessing
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fused_moe.config import tables
from fused_moe.config.config import BUCKETS, CARDS, Card, Config, Tile
from fused_moe.config.heuristics import heuristic
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry

CARD, SHAPE = CARDS["h100"], Shape(2048, 768, 128, 8)
TUNED = Config(False, 32, Tile(32, 64, 3), Tile(64, 32, 5), Tile(16, 64, 2), programs=2)

# Version 1 with only its required fields. Every later release must read this text.
VERSION_1 = """{
  "format": "fused-moe table",
  "version": 1,
  "card": { "name": "NVIDIA H100 80GB HBM3", "capability": 90, "sms": 132, "shared": 232448 },
  "shape": { "hidden": 2048, "width": 768, "experts": 128, "top_k": 8 },
  "buckets": {
    "8": {
      "config": {
        "few": false,
        "rows": 32,
        "gate_up": { "n": 32, "k": 64, "stages": 3 },
        "down": { "n": 64, "k": 32, "stages": 5 },
        "router": { "n": 16, "k": 64, "stages": 2 },
        "programs": 2
      }
    }
  }
}
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_MOE_CACHE", str(tmp_path))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    return tmp_path / "nvidia-h100-80gb-hbm3-132sm_H2048-I768-E128-k8_bfloat16.json"


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1.encode(),
        codecs.BOM_UTF8 + VERSION_1.replace("\n", "\r\n").encode(),
        VERSION_1.encode("utf-16"),
    ],
    ids=["plain", "notepad", "utf-16"],
)
def test_version_1_serves_its_bucket(path, data):
    path.write_bytes(data)
    assert registry.pick_config(CARD, SHAPE, 5) == (TUNED, str(path))


@pytest.mark.parametrize(
    ("card", "shape", "tokens"),
    [
        (CARD, SHAPE, 4096),
        (CARD, SHAPE, 4),
        (CARD, replace(SHAPE, width=704), 8),
        (CARD, replace(SHAPE, dtype="float32"), 8),
        (CARD, replace(SHAPE, shared_width=512), 8),
        (replace(CARD, name="NVIDIA Z1"), SHAPE, 8),
        (replace(CARD, sms=60), SHAPE, 8),
    ],
)
def test_anything_else_gets_the_heuristic(path, card, shape, tokens):
    path.write_text(VERSION_1)
    assert registry.pick_config(card, shape, tokens) == (heuristic(card, shape, tokens), "heuristic")


def test_the_cache_comes_before_shipped_tables_bucket_by_bucket(path):
    shipped = tables.SHIPPED / path.name
    for tokens in (8, 16):
        tables.store(shipped, CARD, SHAPE, tokens, replace(TUNED, warps=8), {})
    tables.store(path, CARD, SHAPE, 8, TUNED, {})
    assert tables.lookup(CARD, SHAPE, 8) == (TUNED, path)
    assert tables.lookup(CARD, SHAPE, 16) == (replace(TUNED, warps=8), shipped)


def test_a_table_is_read_once_until_it_changes(path, monkeypatch):
    path.write_text(VERSION_1)
    reads, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda self: reads.append(self) or read_bytes(self))
    for tokens in BUCKETS:
        tables.lookup(CARD, SHAPE, tokens)
    assert reads == [path]
    tables.store(path, CARD, SHAPE, 8, replace(TUNED, group=2), {})
    assert tables.lookup(CARD, SHAPE, 8)[0].group == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (VERSION_1[200:], "", "not valid JSON"),
        (VERSION_1, "", "not valid JSON"),
        (VERSION_1, "[" * 100_000, "not valid JSON"),
        (VERSION_1, '{"1": {"BLOCK_SIZE_M": 16}}', 'is not "fused-moe table"'),
        (VERSION_1, "[]", "Expected `object`"),
        (VERSION_1, " " * (2 << 20), "at most 1048576 bytes"),
        ('"version": 1', '"version": 2', "version is 2"),
        ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "tuned for .*H200"),
        ('"width": 768', '"width": 512', "tuned for .*width=512"),
        ('"buckets"', '"bucket"', "missing required field `buckets`"),
        ('"8"', '"7"', "power of two"),
        ('"config"', '"conf"', 'no "config"'),
        ('"rows": 32', '"rows": 48', "rows must be one of"),
        ('"rows": 32', '"rows": "32"', "Expected `int`.*rows"),
        ('"rows": 32', '"rows": [32]', "Expected `int`.*rows"),
        ('"rows": 32', '"rows": 32, "rows": 16', "'rows' appears twice"),
        ('"rows": 32,', "", "missing required field `rows`"),
        ('"programs"', '"program"', "no field 'program'"),
        ('"few": false', '"few": "false"', "Expected `bool`.*few"),
        ('{ "n": 16, "k": 64, "stages": 2 }', "[16, 64, 2]", "Expected `object`.*router"),
        ('"n": 32, "k": 64', '"n": 256, "k": 256', "shared memory"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_table_is_named_and_the_heuristic_serves(path, old, new, cause):
    path.write_text(VERSION_1.replace(old, new))
    with pytest.warns(tables.TableWarning, match=f"{re.escape(str(path))}.*{cause}"):
        assert registry.pick_config(CARD, SHAPE, 8)[1] == "heuristic"


def test_a_bad_bucket_spares_the_others_and_survives_a_write(path):
    path.write_text(VERSION_1.replace('"rows": 32', '"rows": 48'))
    tables.store(path, CARD, SHAPE, 16, TUNED, {})
    with pytest.warns(tables.TableWarning, match="bucket '8'"):
        assert tables.lookup(CARD, SHAPE, 16) == (TUNED, path)
    assert json.loads(path.read_text())["buckets"]["8"]["config"]["rows"] == 48


def test_a_retired_field_is_dropped(path, monkeypatch):
    monkeypatch.setattr(tables, "RETIRED", ("turbo",))
    path.write_text(VERSION_1.replace('"rows"', '"turbo": true, "rows"'))
    assert tables.lookup(CARD, SHAPE, 8) == (TUNED, path)


def test_a_damaged_table_is_never_overwritten(path):
    path.write_text(VERSION_1[:-10])
    with pytest.raises(ValueError, match="not valid JSON"):
        tables.store(path, CARD, SHAPE, 16, TUNED, {})
    assert path.read_text() == VERSION_1[:-10]


def test_a_failed_write_leaves_the_old_table(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path.write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        tables.store(path, CARD, SHAPE, 16, TUNED, {})
    assert path.read_text() == VERSION_1
    assert {entry.name for entry in path.parent.iterdir()} <= {path.name, ".lock"}


def test_an_interpreter_table_never_serves_a_gpu(path):
    tables.store(
        path.with_name(tables.file_name(registry.INTERPRETER, SHAPE)),
        registry.INTERPRETER,
        SHAPE,
        8,
        TUNED,
        {},
    )
    assert tables.lookup(CARD, SHAPE, 8) is None
    next(path.parent.glob("triton-*.json")).rename(path)
    with pytest.warns(tables.TableWarning, match="tuned for .*interpreter"):
        assert tables.lookup(CARD, SHAPE, 8) is None


def test_a_cards_name_stays_text(path):
    card = replace(CARD, name='../"Odd"  {card}\n/é')
    odd = tables.search_paths(card, SHAPE)[0]
    tables.store(odd, card, SHAPE, 8, TUNED, {})
    assert odd.parent == path.parent
    assert tables.lookup(card, SHAPE, 8) == (TUNED, odd)


def write_often(path, tokens, start):
    start.wait()
    for group in range(1, 6):
        tables.store(path, CARD, SHAPE, tokens, replace(TUNED, group=group), {})
        assert tables.read_configs(path, CARD, SHAPE)[0][tokens].group == group


def test_eight_writers_lose_nothing_and_never_show_half_a_table(path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fused_moe.bench.workload", "triton"])
    start = context.Barrier(8)
    writers = [context.Process(target=write_often, args=(path, tokens, start)) for tokens in BUCKETS[:8]]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert tables.read_configs(path, CARD, SHAPE) == (dict.fromkeys(BUCKETS[:8], replace(TUNED, group=5)), [])


def test_the_cache_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("FUSED_MOE_CACHE", "~/tables")
    assert tables.cache_folder() == Path("/home/user/tables")
    monkeypatch.setenv("FUSED_MOE_CACHE", "")
    assert tables.cache_folder() == Path("/xdg/fused-moe")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert tables.cache_folder() == Path("/home/user/.cache/fused-moe")


def test_importing_and_looking_up_write_nothing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    command = [sys.executable, "-m", "fused_moe", "explain", "olmoe", "--card", "a100"]
    subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


def test_every_shipped_table_is_legal_and_was_measured_on_a_gpu():
    assert (tables.SHIPPED / "README.md").is_file()
    for path in tables.SHIPPED.glob("*.json"):
        table = json.loads(path.read_bytes())
        card, shape = Card(**table["card"]), Shape(**table["shape"])
        assert card != registry.INTERPRETER
        assert path.name == tables.file_name(card, shape)
        assert tables.read_configs(path, card, shape)[1] == []
        assert all(entry["measured"]["us"] > 0 for entry in table["buckets"].values())


def test_the_manuals_table_is_valid(path):
    manual = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text(encoding="utf-8")
    assert path.name in manual
    path.write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    assert tables.lookup(CARD, SHAPE, 64)[0].down == Tile(64, 128, 3)
