"""The backward kernel under interleaving, and proof that the check notices each missing wait and release."""

import contextlib
import functools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Tile
from fused_moe.runtime import registry
from fused_moe.runtime.backward import arguments, launch
from tests.support import exact_gradients as exact
from tests.support.races import KERNELS, Fault, Race

pytestmark = pytest.mark.interpreter

SIZES = 32, 24, 2, 1
WIDE = BackwardConfig(16, *[Tile(32, 32, 2)] * 3, 32)
# name: the problem, and its config
SCENARIOS = {
    "plain": (lambda: exact.plain(torch.float32, 18, (32, 16, 2, 2)), replace(exact.SMALL, rows=16, tail=0)),
    "adapters": (lambda: exact.plain(torch.float32, 6, SIZES, rank=3), WIDE),
    "everything": (lambda: exact.everything(rank=19, weight_on_input=True), replace(exact.SMALL, ahead=True)),
}


class BackwardRace(Race):
    """The kernel's arguments overlap, so this watches the tensors that they are views of."""

    @contextlib.contextmanager
    def installed(self):
        self.kernel, build, take = launch.moe_backward, arguments.build, arguments.Memory.take

        def building(request, tensors, found, memory, semaphores):
            self.parts = []
            self.watched = [("output", tuple(found.values()), True, False), ("slot", semaphores, True, True)]
            self.watched.append(("input", tuple(tensors.values()), False, True))
            return build(request, tensors, found, memory, semaphores)

        with (
            mock.patch.object(launch, "moe_backward", self),
            mock.patch.object(arguments, "build", building),
            mock.patch.object(
                arguments.Memory, "take", lambda *a: self.parts.append(take(*a)) or self.parts[-1]
            ),
        ):
            yield self

    def groups(self, args):
        return [*self.watched, ("scratch", tuple(part for part in self.parts if part.numel()), True, False)]


@functools.cache
def problem(name, grid):
    """Its forward pass has run. The backward pass takes over that call's overrides."""
    torch.manual_seed(1)
    build, config = SCENARIOS[name]
    with registry.override(backend="triton", backward=config, grid=grid):
        return build().forward()


def run(name, race, grid=5):
    with race.installed():
        return problem(name, grid).gradients()


@pytest.mark.parametrize(
    "name", ["plain", *(pytest.param(n, marks=pytest.mark.slow) for n in list(SCENARIOS)[1:])]
)
def test_any_interleaving_gives_the_same_bits(name):
    first = problem(name, 1).check(run(name, BackwardRace(0), grid=1))
    for seed, resident in enumerate([None, 2]):
        found = run(name, BackwardRace(seed, resident))
        assert all(torch.equal(found[key], first[key]) for key in first)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 212))
def test_random_layers_calls_and_configs(seed):
    case, config = exact.drawn(seed)
    with registry.override(backend="triton", backward=config, grid=2 + seed % 7):
        case.forward()
    with BackwardRace(seed, [None, 2][seed % 2]).installed():
        case.check()


@functools.cache
def pieces():
    run("adapters", race := BackwardRace(0))
    return sorted(piece for piece in race.seen if not piece.startswith("barrier"))


def test_the_scenario_reaches_every_wait_in_the_source():
    in_source = {
        f"wait {path.name}:{number}"
        for path in (KERNELS / "backward").glob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(r"sync\.wait\(", line)
    }
    assert in_source and in_source <= set(pieces())


def caught(piece):
    try:
        for seed in range(6):
            run("adapters", BackwardRace(seed, removed=piece))
    except Fault:
        return True
    return False


@pytest.mark.parametrize("kind", ["wait", pytest.param("release", marks=pytest.mark.slow)])
def test_removing_any_piece_is_caught(kind):
    of_kind = [piece for piece in pieces() if piece.startswith(kind)]
    assert of_kind and [piece for piece in of_kind if not caught(piece)] == []
