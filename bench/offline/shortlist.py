"""Let the simulator choose a few configs for each case of `targets.GOALS`, for the GPU to decide among.

It needs g++ and no GPU, and should run under the GPU host's Triton. gpu_host.py reads what it writes.
"""

import argparse
import functools
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

import msgspec

import targets
from fused_moe.bench.pool import Failure, Pool, watched
from fused_moe.bench.presets import named
from fused_moe.config import config as configs
from fused_moe.config import tables
from fused_moe.config.config import Card, Config
from fused_moe.config.heuristics import heuristic
from fused_moe.core.files import read_as, replacing
from fused_moe.core.spec import Shape
from fused_moe.tuning import neighbours
from fused_moe.tuning.journal import Journal
from fused_moe.tuning.search import DEFAULT, Trial

BENCH = Path(__file__).resolve().parents[1]
DESTINATION = BENCH.parent / "carry" / "shortlist.json"
_NOISE = 1.08  # the model cannot tell smaller differences
_PATIENCE = 1800  # seconds to compile and model one call


class Candidate(msgspec.Struct):
    """A neighbour of the heuristic's config."""

    model: str
    tokens: int
    move: str
    config: dict
    modelled_us: float


def enter(file: Path, card: Card, folder: Path) -> None:
    """Put the candidates in the journals of a folder of tables, so that the tuner times them first."""
    for each in read_as(file, list[Candidate]):
        shape, config = named(each.model), tables.FORWARD.parse_config(each.config)
        trial = Trial(each.tokens, config, each.move, heuristic(card, shape, each.tokens))
        Journal(folder / tables.FORWARD.file_name(card, shape)).timed(trial)


def best(times: dict[str, float], keep: int) -> list[str]:
    """The fastest moves, of those that may beat the default."""
    bar = _NOISE * times.get(DEFAULT, float("inf"))
    return sorted((move for move in times if move != DEFAULT and times[move] < bar), key=times.get)[:keep]


@functools.lru_cache(maxsize=1)
def _layer(shape: Shape) -> object:
    from tests.gpusim.layers import Layer

    return Layer(shape)


def _microseconds(shape: Shape, tokens: int, config: Config, card: str) -> float:
    sys.path.append(str(BENCH))
    import modelled

    with watched(_PATIENCE):
        run, *_ = modelled.simulate(_layer(shape), modelled.Call(tokens, config), card, time_only=True)
    return run.ns / 1e3


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="PRESET[:FORMAT]", help=f"default: {' '.join(targets.GOALS)}")
    add("--tokens", type=int, nargs="+", choices=configs.BUCKETS, metavar="T", help="default: the goals'")
    add("--card", default="h200", choices=configs.CARDS)
    add("--moves", type=int, default=16, metavar="N", help="to model for each case (default: 16)")
    add("--keep", type=int, default=4, metavar="N", help="for each case (default: 4)")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="default: one for each core")
    add("--out", type=Path, default=DESTINATION, metavar="FILE", help="default: carry/shortlist.json")
    arguments, found = parser.parse_args(argv), []
    try:
        cases = [
            (model, named(model), tokens)
            for model in arguments.models or targets.GOALS
            for tokens in arguments.tokens or targets.GOALS.get(model, [1])
        ]
        if arguments.out.exists():
            read_as(arguments.out, list[Candidate])  # no other kind of file is replaced
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    card = configs.CARDS[arguments.card]
    with Pool(max(1, arguments.jobs)) as pool:
        for model, shape, tokens in cases:
            default = heuristic(card, shape, tokens)
            moved = {
                DEFAULT: default,
                **dict(neighbours.around(default, card, shape, tokens)[: arguments.moves]),
            }
            jobs = {
                move: (_microseconds, shape, tokens, each, arguments.card) for move, each in moved.items()
            }
            ended = dict(pool.map(jobs))
            times = {move: us for move, us in ended.items() if not isinstance(us, Failure)}
            chosen = best(times, arguments.keep)
            found += [Candidate(model, tokens, move, asdict(moved[move]), times[move]) for move in chosen]
            shown = [f"{move} {times[move]:.1f}" for move in (DEFAULT, *chosen) if move in times]
            shown += [f"{move} failed: {ended[move].reason}" for move in ended if move not in times]
            print(f"{model} at {tokens}, modelled µs: {'; '.join(shown)}", flush=True)
            with replacing(arguments.out) as draft:  # after each case, so that Ctrl-C loses only one
                draft.write_text(json.dumps(msgspec.to_builtins(found), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
