"""Gives registers their slots, and lays a kernel's instructions out as the arrays that the core reads."""

from dataclasses import dataclass
from typing import Any

import numpy

from . import native, ptx

# The first slots, in the order of the core's `Special`.
SPECIALS = (
    "%tid.x", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z",
    "%ntid.x", "%smid",
)  # fmt: skip


@dataclass
class Assembly:
    code: numpy.ndarray
    operands: numpy.ndarray
    pool: numpy.ndarray  # each constant, once for every lane
    slots: int
    statements: list[ptx.Statement]  # of each instruction


def link(
    code: list[dict[str, Any]], constants: dict[tuple[Any, int], int], starts: list[int], heads: set[int]
) -> Assembly:
    """`starts` has the first instruction of each statement, and `heads` those that have a label."""

    def resolved(value: Any) -> int:
        return starts[value[1]] if isinstance(value, tuple) else value

    core, (slots, count) = native.core(), _allocate(code, heads)
    rows, operands = [], []
    for each in code:
        issue, pipe, cycles, latency = each["cost"]
        row = {
            "op": core.ops[each["op"]],
            "mode": core.modes[each.get("mode", "none")],
            "type": core.types[each.get("type", "u32")],
            "origin": core.types[each.get("origin", "u32")],
            "flags": sum(1 << core.flags[flag] for flag in each["flags"]),
            "guard": slots.get(each["guard"], -1),
            "guard_flip": -each["flip"],
            "first": len(operands),
            "results": len(each["results"]),
            "sources": len(each["sources"]),
            "number": resolved(each.get("number", 0)),
            "offset": each.get("offset", 0),
            "pipe": core.pipes[pipe],
        }
        rows.append((*map(row.get, native.INTEGERS), issue, cycles, latency))
        operands += [slots[r] if isinstance(r, tuple) else r for r in (*each["results"], *each["sources"])]
    pool = b"".join(resolved(value).to_bytes(bits // 8, "little") * 32 for value, bits in constants)
    arrays = numpy.array(rows, native.INSTRUCTION), numpy.array(operands, "i4"), numpy.frombuffer(pool, "u4")
    return Assembly(*arrays, count, [each["statement"] for each in code])


def _registers(instruction: dict[str, Any]) -> list[tuple[Any, int]]:
    operands = *instruction["sources"], instruction["guard"], *instruction["results"]
    return list(dict.fromkeys(each for each in operands if isinstance(each, tuple)))


def _allocate(code: list[dict[str, Any]], heads: set[int]) -> tuple[dict[Any, int], int]:
    """Registers that live within one basic block share slots; the others have their own."""
    block = 0
    blocks: dict[Any, int | None] = {}
    last: dict[Any, int] = {}
    for place, each in enumerate(code):
        block += place in heads
        for register in _registers(each):
            born = register in each["results"] and not each["guard"] and register not in each["sources"]
            if blocks.setdefault(register, block if born else None) != block:
                blocks[register] = None
            last[register] = place
    slots: dict[Any, int] = {(name, 32): place for place, name in enumerate(SPECIALS)}
    unused: dict[int, list[int]] = {32: [], 64: []}
    count = len(slots)
    for place, each in enumerate(code):
        used = _registers(each)
        for register in used:
            if register not in slots and blocks[register] is not None and unused[register[1]]:
                slots[register] = unused[register[1]].pop()
            elif register not in slots:
                slots[register], count = count, count + register[1] // 32
        for register in used:
            if blocks[register] is not None and last[register] == place:
                unused[register[1]].append(slots[register])
    return slots, count
