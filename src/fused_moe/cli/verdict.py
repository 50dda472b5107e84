"""`fused-moe verdict`."""

import argparse

from fused_moe.checks import require
from fused_moe.config import tables
from fused_moe.core.files import local_path
from fused_moe.tuning import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = f"tables, or folders of them (default: ${tables.CACHE_VARIABLE}, or the user's cache)"
    parser.add_argument("paths", nargs="*", type=local_path, metavar="PATH", help=meaning)


def run(arguments: argparse.Namespace) -> None:
    found = []
    for path in arguments.paths or [tables.cache_folder()]:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        require(path.exists() and files, f"there is no table at {path}; fused-moe tune writes them")
        found += [file.resolve() for file in files]
    print(*report.verdict(dict.fromkeys(found)), sep="\n")
