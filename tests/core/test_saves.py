"""Every writer: foreign files, kills, rivals, full disks and `~`."""

import errno
import itertools
import os
import resource
import signal
import sys
import traceback

import pytest
import torch
from safetensors.torch import save_file

import fused_moe
from fused_moe.bench import chart, results
from fused_moe.config import tables
from fused_moe.config.config import CARDS
from fused_moe.config.heuristics import heuristic
from fused_moe.core import files
from fused_moe.core.spec import Shape
from fused_moe.parallel import Placement, Recording, load_placements, save_placements
from fused_moe.timeline import Span, Timeline
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import Trial
from tests.support import cases

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def layer():
    return fused_moe.MoE(*cases.weights(32, 16, 4), 2)


def recording():
    return Recording.from_routes(torch.tensor([[[0, 1], [2, 3]]]))


def timeline():
    traced = Timeline()
    traced.spans = lambda: [Span(0, 0, 0, "down", 0.0, 1.0, 2.0)]
    return traced


WRITERS = {
    "layer.safetensors": lambda path: fused_moe.save(layer(), path),
    "recording.safetensors": lambda path: recording().save(path),
    "placement.json": lambda path: save_placements([Placement.contiguous(4, 2)], path),
    "results.json": lambda path: results.save(path, []),
    "timeline.json": lambda path: timeline().save(path),
    "heat.svg": lambda path: recording().draw(path),
    "chart.png": lambda path: chart.save(path, []),
    "chart.pdf": lambda path: chart.save(path, []),
}


def fork(work):
    """Start `work` in a child, and return a function that waits for its exit code."""
    if child := os.fork():
        return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        torch.set_num_threads(1)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def killed(work, step):
    """Whether `work` got as far as a kill before its `step`th change to a folder."""

    def doomed():
        steps, changes = itertools.count(), ("rename", "link", "symlink", "remove", "rmdir", "mkdir", "chmod")

        def count(event, _):
            if event.removeprefix("os.") in changes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        work()

    code = fork(doomed)()
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.fixture
def small_disk():
    """Runs a function while no file can pass 16 bytes."""

    def run(work):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            work()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return run


@pytest.mark.parametrize("name", WRITERS)
def test_a_foreign_file_is_spared(tmp_path, name):
    save_file({"embedding": torch.ones(2)}, tmp_path / "weights")
    (tmp_path / "config").write_text('{"version": 1, "traceEvents": []}')
    for foreign in (tmp_path / "weights", tmp_path / "config"):
        for link in (os.symlink, os.link):
            before = foreign.read_bytes()
            link(foreign, tmp_path / name)
            with pytest.raises(ValueError, match=f"{name} exists and holds no .*; not overwriting it"):
                WRITERS[name](tmp_path / name)
            assert (tmp_path / name).read_bytes() == foreign.read_bytes() == before
            (tmp_path / name).unlink()


@pytest.mark.parametrize("name", WRITERS)
def test_an_empty_file_and_an_earlier_save_are_replaced_through_a_link(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (file := tmp_path / "file").touch(0o640)
    (tmp_path / name).symlink_to("file")
    for _ in range(2):
        before = file.stat()
        WRITERS[name](f"~/{name}")
        assert file.stat().st_size and file.stat().st_ino != before.st_ino
        assert file.stat().st_mode == before.st_mode
    assert {path.name for path in tmp_path.iterdir()} == {"file", name}


def test_readers_take_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("recording.safetensors", "placement.json", "results.json"):
        WRITERS[name](tmp_path / name)
    assert Recording.load("~/recording.safetensors").counts.tolist() == [[1, 1, 1, 1]]
    assert load_placements("~/placement.json")[0].ranks == ((0, 1), (2, 3))
    assert results.load("~/results.json") == []


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, small_disk, name):
    WRITERS[name](path := tmp_path / name)
    before = path.read_bytes()
    with pytest.raises(OSError, match=f"cannot write .*{name}: .*{os.strerror(errno.EFBIG)}"):
        small_disk(lambda: WRITERS[name](path))
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_full_disk_under_the_tuner(tmp_path, small_disk):
    path, card, shape = tmp_path / "table.json", next(iter(CARDS.values())), Shape(64, 32, 8, 2)
    config = heuristic(card, shape, 1)
    with pytest.raises(OSError, match=r"cannot write .*table\.json: "):
        small_disk(lambda: tables.store(path, card, shape, 1, config, {}))
    with pytest.raises(OSError, match=r"cannot write .*table\.journal: "):
        small_disk(lambda: Journal(path).timed(Trial(1, config, "", None, 1.0)))


def test_the_draft_of_a_killed_save_goes_but_a_live_one_stays(tmp_path):
    def die():
        with files.replacing(tmp_path / "dead") as draft:
            draft.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    with files.replacing(tmp_path / "live") as draft:
        draft.write_text("whole")
        assert fork(die)() == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 2
        fused_moe.save(layer(), tmp_path / "other")
        assert list(tmp_path.glob(".*")) == [draft.parent]
    assert (tmp_path / "live").read_text() == "whole"


def adapted(number):
    """Its alpha, and every value of its factors, tell which one it is."""
    moe = layer()
    for parameter in moe.add_lora(8, 8 * number):
        parameter.data.fill_(number)
    return moe


def save_lora(moe, folder):
    fused_moe.save_lora({0: moe}, folder, family="qwen3_moe")


def number_in(folder, moe):
    moe.load_lora(folder, layer=0, family="qwen3_moe")
    a, _, scale = moe.lora()["down"]
    assert a.unique().tolist() == [scale]
    return scale


def contents(folder):
    return [(folder / name).read_bytes() if (folder / name).exists() else None for name in ADAPTER]


def assert_tidy(folder):
    assert sorted(path.name for path in folder.iterdir() if path.name != ".lock") == ADAPTER
    assert not any(path.is_symlink() for path in folder.iterdir())


@pytest.mark.parametrize("start", ["nothing", "files", "links"])
def test_an_adapter_killed_at_any_step_is_the_old_or_the_new(tmp_path, start):
    """By the bytes under PEFT's two names, so for any reader."""
    old, new, seen = adapted(1), adapted(2), set()
    save_lora(old, tmp_path / "old")
    save_lora(new, tmp_path / "new")
    blobs = contents(tmp_path / "old")
    whole = [[None, None] if start == "nothing" else blobs, contents(tmp_path / "new")]
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        if start == "files":
            save_lora(old, folder)
        for name in ADAPTER * (start == "links"):  # as in the hub's cache
            (folder / name).symlink_to(f"../old/{name}")
        if not killed(lambda folder=folder: save_lora(new, folder), step):
            break
        seen.add(whole.index(left := contents(folder)))
        with files.replacing(folder / "notes"):  # any save tidies up
            pass
        assert contents(folder) == left
        assert not any(path.lstat().st_size for path in folder.glob(".saving-*/*/*"))
    assert seen == {0, 1} and contents(folder) == whole[1] and contents(tmp_path / "old") == blobs
    assert_tidy(folder)


def test_eight_writers_and_a_reader_of_one_adapter(tmp_path):
    layers, reader = [adapted(number) for number in range(1, 9)], layer()
    save_lora(layers[0], tmp_path)
    waits = [fork(lambda moe=moe: [save_lora(moe, tmp_path) for _ in range(4)]) for moe in layers]
    try:
        for _ in range(60):
            number_in(tmp_path, reader)
    finally:
        codes = [wait() for wait in waits]
    assert codes == [0] * 8 and number_in(tmp_path, reader) in range(1, 9)
    assert_tidy(tmp_path)


def test_a_save_between_the_config_and_the_weights_is_noticed(tmp_path, monkeypatch):
    from fused_moe.checkpoints.peft import reading

    save_lora(adapted(1), tmp_path)
    pending, real = [adapted(2)], reading.open_file

    def overtaken(path):
        while pending:
            save_lora(pending.pop(), tmp_path)
        return real(path)

    monkeypatch.setattr(reading, "open_file", overtaken)
    assert number_in(tmp_path, layer()) == 2


def test_an_adapter_where_there_are_no_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "symlink", refuse)
    for number in (1, 2):
        save_lora(adapted(number), tmp_path)
        assert number_in(tmp_path, layer()) == number
    assert_tidy(tmp_path)


def test_an_adapter_on_a_full_disk_or_over_foreign_files(tmp_path, small_disk):
    save_lora(adapted(1), tmp_path)
    with pytest.raises(OSError, match=f"cannot write {tmp_path}: "):
        small_disk(lambda: save_lora(adapted(2), tmp_path))
    assert number_in(tmp_path, layer()) == 1
    assert_tidy(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        save_lora(adapted(2), tmp_path / ADAPTER[1])
    (tmp_path / ADAPTER[0]).write_text('{"peft_type": "IA3"}')
    with pytest.raises(ValueError, match="not overwriting"):
        save_lora(adapted(2), tmp_path)
