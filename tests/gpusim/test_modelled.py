"""bench/modelled.py, and the model's times against the H200's."""

import contextlib
import io
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulator


def modelled(line):
    script = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "modelled.py"))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert script["main"](line.split()) == 0
    return out.getvalue().splitlines()


def test_times_are_labelled_as_modelled():
    lines = modelled("--hidden 256 --width 128 --experts 8 --top-k 2 --format int8 --card l40s --timeline")
    assert "a model of l40s" in lines[0] and "modelled µs" in lines[1] and "Modelled timeline:" in lines
    tokens, us, error = map(float, lines[2].split()[:3])
    assert tokens == 1 and 1 < us < 100 and 0 < error < 0.015, lines


@pytest.mark.slow
def test_a_scheme_and_an_adapter_add_their_traffic():
    def row(more):
        lines = modelled(f"--hidden 256 --width 256 --experts 8 --top-k 8 --card a100 {more}")
        return [float(cell) for cell in lines[2].split()[:4]]

    (*_, bare), (*_, error, adapted) = row("--scheme Q3_K"), row("--scheme Q3_K --lora 16")
    # 1.6 million weights of about 3.6 bits, and 0.4 MB of factors
    assert 0.6 < bare < 0.9 and 0.3 < adapted - bare < 0.6 and error < 0.015, (bare, adapted, error)


def test_granite_is_modelled_near_its_measured_time():
    lines = modelled("granite-1b --tokens 1 16 --compare")
    rows = [line.split() for line in lines[2:-1]]
    assert [row[-1] for row in rows] == ["table", "race"], lines
    assert all(0.8 < float(row[1]) / float(row[-3]) < 1.2 for row in rows), lines
