"""A harness for the tuner whose faults and times a test chooses. Each worker process imports this."""

import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import torch

import fused_moe
from fused_moe.bench.presets import PRESETS
from fused_moe.cli import tune as command
from fused_moe.config.config import CARDS
from fused_moe.config.heuristics import heuristic
from fused_moe.tuning.harness import Harness
from fused_moe.tuning.search import Search, Trial

CARD, SHAPE, TOKENS = CARDS["h100"], PRESETS["tiny"], 32
DEFAULT = heuristic(CARD, SHAPE, TOKENS)


def variant(group):
    return replace(DEFAULT, group=group)


# What a config does is written in its `group`. Each faulty one would be the fastest.
GOOD, MARGINAL, LUCKY, WRONG_AT_33 = 101, 102, 103, 104
FAULTS = {
    201: "RuntimeError: cannot compile",
    202: "crashed with exit code -9",
    203: "spills registers",
    204: "too much shared memory",
    205: "WrongOutput",
    206: "WrongOutput",
    207: "WrongOutput",
    208: "RuntimeError: illegal memory access",
    209: "crashed with exit code -9",
    210: "hung",
}
_poisoned = False


@dataclass(frozen=True)
class Scripted(Harness):
    log: Path
    broken_default: bool = False

    def build(self, config, tokens):
        if config.group == 201:
            raise RuntimeError("cannot compile")
        if config.group == 202:
            os.kill(os.getpid(), signal.SIGKILL)
        return SimpleNamespace(
            stack=256 * (config.group == 203), shared=1 << (20 if config.group == 204 else 10)
        )

    def layers(self, config):
        def spoil(layer):
            def call(x):
                global _poisoned
                _poisoned |= config.group == 208 or (self.broken_default and config == DEFAULT)
                if _poisoned:  # as in CUDA, for the rest of the process
                    raise RuntimeError("illegal memory access")
                if config.group == 209:
                    os.kill(os.getpid(), signal.SIGKILL)
                if config.group == 210:
                    time.sleep(3600)
                with fused_moe.backend("torch"):
                    y = layer(x)
                if config.group == 205 or (config.group, len(x)) in ((206, 17), (WRONG_AT_33, 33)):
                    y[-1] = 0
                return y + 0 * torch.empty_like(y) if config.group == 207 else y

            return call

        return [spoil(layer) for layer in super().layers(config)]

    def time(self, tokens, config, give_up):
        with self.log.open("a") as log:
            print(config.group, give_up, file=log)
        us = super().time(tokens, config, give_up)
        return 50 if config.group == LUCKY else us

    def timer(self, tokens, config):
        self.check(tokens, config)
        us = (
            10
            if config.group in FAULTS
            else {GOOD: 80, WRONG_AT_33: 80, MARGINAL: 99.5}.get(config.group, 100)
        )
        return lambda give_up: us


def run(path, search, budget=500, timeout=60, jobs=1, **script):
    harness = Scripted(CARD, SHAPE, torch.device("cpu"), timeout, path.with_name("log"), **script)
    return command.tune(harness, search, path, budget, jobs)


def tune(path, groups, **options):
    search = Search(CARD, SHAPE, [TOKENS], limit=1)
    for group in groups:
        search.enter(Trial(TOKENS, variant(group), "test", DEFAULT))
    assert run(path, search, **options)
    return search
