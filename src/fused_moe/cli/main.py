"""The `fused-moe` command. Each subcommand's module has `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import importlib.metadata
import sys
import time
from collections.abc import Sequence

_COMMANDS = {
    "quantize": ("fused_moe.cli.quantize", "quantise the experts of a model, a layer at a time"),
    "bench": ("fused_moe.cli.bench", "check and time layers, against the floor and against peers"),
    "tune": ("fused_moe.cli.tune", "find the fastest config for each token bucket of a shape"),
    "check": ("fused_moe.cli.check", "check the kernel on this GPU, then tune a table to contribute"),
    "verdict": ("fused_moe.cli.verdict", "sum up tuned tables: which moves won, and what tuning gained"),
    "explain": ("fused_moe.cli.explain", "show the backend and config that a call would use, and why"),
    "place": ("fused_moe.cli.place", "place experts on GPUs, from a recording of routes"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit code, which is 2 for bad input."""
    started = time.monotonic()
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="fused-moe", description="A whole MoE layer in one Triton launch.")
    parser.add_argument("--version", action="version", version=f"fused-moe {_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            command = importlib.import_module(module)
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv, argparse.Namespace(started=started))
    try:
        return command.run(arguments) or 0
    except (ValueError, OSError) as error:
        print(f"fused-moe {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _version() -> str:
    try:
        return importlib.metadata.version("fused-moe")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
