"""A compiled kernel in the core's form, and one run of it."""

import functools
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy
import triton
from triton.runtime.cache import get_cache_manager

from . import native, ptx
from .assemble import assemble
from .cards import Card
from .link import Assembly


class Fault(RuntimeError):
    """What would crash, hang or be undefined on a card."""


@dataclass(frozen=True)
class Run:
    """One launch. Every time in it is modelled."""

    code: "Code"
    programs: int
    resident: int  # programs that fit on an SM
    executed: list[ptx.Statement]  # those that some lane ran
    ns: float
    instructions: float
    dram_read: float  # bytes
    dram_written: float
    l2_read: float
    l2_written: float
    flops: float
    tensor_busy: float  # ns, summed over the SMs
    issue_busy: float
    shared_busy: float
    bank_conflicts: float
    barriers: float
    atomics: float
    skipped_math: float  # above 0 if the flop budget ran out


class Code:
    """A kernel from Triton's cache. `source` is what it was compiled from."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.source, self.metadata = source, metadata
        files = get_cache_manager(metadata.hash).get_group(f"{metadata.name}.json")
        self.files = {Path(name).suffix[1:]: Path(path) for name, path in files.items()}
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", self.files["cubin"]]
        usage = re.findall(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(dump, text=True))
        self.registers, self.spilled = map(int, usage[0])

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """By dotted name: the value of each argument that was compiled in, and the type of each other."""

        def walk(names: Iterable[Any], kinds: Iterable[Any], path: tuple[int, ...]) -> Iterator[Any]:
            for place, (name, kind) in enumerate(zip(names, kinds, strict=True)):
                if isinstance(kind, tuple):
                    inner = walk(getattr(kind, "_fields", range(len(kind))), kind, (*path, place))
                    yield from ((f"{name}.{rest}", value) for rest, value in inner)
                else:
                    value = self.source.constants.get((*path, place), kind)
                    yield name, getattr(value, "value", value)

        return dict(walk(self.source.signature, self.source.signature.values(), ()))

    @functools.cached_property
    def function(self) -> ptx.Function:
        return ptx.parse(self.files["ptx"].read_text())

    @functools.cached_property
    def _assembled(self) -> tuple[numpy.ndarray, Assembly]:
        parameters = numpy.zeros(sum(max(self.function.parameters.values())), "u1")
        return parameters, assemble(self.function, parameters.ctypes.data)

    def run(
        self,
        card: Card,
        grid: tuple[int, int, int],
        values: list[Any],
        ranges: numpy.ndarray,
        **settings: Any,
    ) -> Run:
        """`values` are the parameters, as integers or bytes. `ranges` is the memory that it may touch."""
        core, metadata, (parameters, assembly) = native.core(), self.metadata, self._assembled
        for (offset, size), value in zip(self.function.parameters.values(), values, strict=True):
            raw = value if isinstance(value, bytes) else (value % 256**size).to_bytes(size, "little")
            parameters[offset : offset + size] = list(raw)
        threads = 32 * metadata.num_warps
        resident = min(
            65536 // (triton.cdiv(self.registers, 8) * 8 * threads),
            (card.shared + 1024) // (metadata.shared + 1024),
            2048 // threads,
        )
        settings |= asdict(card) | {"resident": resident}
        settings["start_ns" if metadata.launch_pdl else "predecessor_ns"] = 0
        executed = numpy.zeros(len(assembly.code), "u1")
        arrays = assembly.code, assembly.operands, assembly.pool, ranges, executed
        sizes = len(ranges), assembly.slots, threads, metadata.shared, *grid
        kernel = numpy.array([*(each.ctypes.data for each in arrays), *sizes], "u8")
        constants = numpy.array([settings[name] for name in core.card], "f8")
        counts, where = numpy.zeros(len(core.counts)), numpy.zeros(2, "i8")
        if problem := core.simulate(*(each.ctypes.data for each in (kernel, constants, counts, where))):
            at = assembly.statements[where[0]]
            raise Fault(f"{problem.decode()}: program {where[1]}, {at.source}, `{at.text[:160]}`")
        statements = [assembly.statements[place] for place in executed.nonzero()[0]]
        named = dict(zip(core.counts, counts.tolist(), strict=True))
        return Run(self, grid[0] * grid[1] * grid[2], resident, statements, **named)
