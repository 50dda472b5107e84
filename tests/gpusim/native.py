"""Builds the C++ core on first use, and mirrors its structures."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from triton.runtime.cache import get_cache_manager

COMPILER = "g++"
_SOURCES = Path(__file__).parent / "core"
_FLAGS = (
    "-std=c++20", "-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-march=native",
    "-fno-strict-aliasing", "-fno-math-errno", "-fno-operator-names", "-Wno-psabi", "-shared", "-fPIC",
)  # fmt: skip

INTEGERS = (
    "op", "mode", "type", "origin", "flags", "guard", "guard_flip", "first", "results", "sources", "number",
    "offset", "pipe",
)  # fmt: skip
INSTRUCTION = numpy.dtype(
    [*((name, "i4") for name in INTEGERS), ("issue", "f4"), ("cost", "f4"), ("latency", "f4")]
)
TENSOR_MAP = "Q4i5i5i5q"


class Core(NamedTuple):
    """The entry point, then the numbers of the names in each list of machine.h."""

    simulate: Any
    ops: dict[str, int]
    modes: dict[str, int]
    types: dict[str, int]
    flags: dict[str, int]
    pipes: dict[str, int]
    card: dict[str, int]
    counts: dict[str, int]


@functools.cache
def core() -> Core:
    library = ctypes.CDLL(_built())
    library.names.restype = library.simulate.restype = ctypes.c_char_p
    library.simulate.argtypes = [ctypes.c_void_p] * 4
    lists = [names.split() for names in library.names().decode().split("|")]
    return Core(library.simulate, *({name: place for place, name in enumerate(each)} for each in lists))


def _built() -> str:
    """The library's path in Triton's cache, which writes atomically, so several processes may build it."""
    # The macros tell the compiler's version, and what -march=native means on this CPU.
    macros = subprocess.check_output([COMPILER, *_FLAGS, "-dM", "-E", "-x", "c++", "-"], input=b"")
    parts = [" ".join(_FLAGS).encode(), macros, *map(Path.read_bytes, sorted(_SOURCES.iterdir()))]
    cache, name = get_cache_manager(hashlib.sha256(b"".join(parts)).hexdigest()), "gpusim.so"
    if path := cache.get_file(name):
        return path
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([COMPILER, *_FLAGS, _SOURCES / "run.cpp", "-o", Path(folder, name)], check=True)
        return cache.put(Path(folder, name).read_bytes(), name, binary=True)
