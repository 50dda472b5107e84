"""`fused-moe check`."""

import argparse
import sys

import torch

from fused_moe.bench.pool import Failure, Pool
from fused_moe.bench.workload import free_bytes
from fused_moe.cli import tune
from fused_moe.core.shapes import summary
from fused_moe.tuning import selftest

_DEFAULT = "qwen3-30b"
_TIMEOUT = 180  # seconds for a check, which compiles up to two kernels
_PROCESS_BYTES = 2e9  # of device memory for one check, CUDA's own included


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `tune`, and one more."""
    tune.add_arguments(parser)
    parser.add_argument("--no-tune", action="store_true", help="only check")
    parser.epilog = f"The checks have layers of their own. With no shape, it then tunes {_DEFAULT}."


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a check failed, and then tunes nothing."""
    plan = tune.planned(arguments, [_DEFAULT])  # so that bad input stops it at once
    import triton

    card, device = plan.card, plan.device
    print(f"{card.name}, sm_{card.capability}; torch {torch.__version__}, Triton {triton.__version__}")
    if not _passes(device, plan.jobs, max(_TIMEOUT, arguments.timeout or 0)):
        advice = "Please report this output. Until it is mended, FUSED_MOE_BACKEND=torch avoids the kernel."
        print(f"The kernel failed on {card.name}, so nothing was tuned. {advice}", file=sys.stderr)
        return 1
    print("Every check passed.")
    if arguments.no_tune:
        return 0
    if not plan.carry_out():
        return 1
    if device.type == "cuda":
        print("To contribute, add these files to the repository and paste this output in the pull request:")
        print(*(f"  {plan.folder / name} as configs/{name}" for name in plan.tables), sep="\n")
    return 0


def _passes(device: torch.device, jobs: int, timeout: float) -> bool:
    """Print a line for each check as it ends. A hang ends them all, as each might take the whole timeout."""
    passed = True
    with Pool(max(1, int(min(jobs, free_bytes(device) / _PROCESS_BYTES)))) as pool:
        for check, result in pool.map(
            {each: (each.run, device, timeout) for each in selftest.checks(device)}
        ):
            what = f"{check.function.__name__:12} {check.tokens:4} tokens, {summary(check.shape)}"
            if not isinstance(result, Failure):
                print(f"ok      {what}", flush=True)
                continue
            passed, hung = False, result.reason == "hung"
            print(f"FAILED  {what}: {result.reason}" + f" for {timeout:g} s" * hung, flush=True)
            if hung:
                break
    return passed
