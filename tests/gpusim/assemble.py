"""Turns PTX statements into the core's instructions, each with its cost on the card."""

import re
import struct
from typing import Any

from . import native, ptx
from .link import SPECIALS, Assembly, link

SHARED_BASE = 1024
ALIASES = {"b8": "u8", "b16": "u16", "b32": "u32", "b64": "u64"}
# Memory is sequentially consistent here, so that these order nothing more.
NO_EFFECT = (
    "fence.proxy", "fence.mbarrier_init", "wgmma.fence", "setmaxnreg", "griddepcontrol.launch_dependents",
    "mbarrier.inval", "tcgen05.wait", "tcgen05.fence", "tcgen05.relinquish", "cp.async.bulk.commit_group",
    "cp.async.bulk.wait_group", "bar.warp", "createpolicy", "prefetch.tensormap", "prefetch.param",
)  # fmt: skip

# Any other modifier is refused, since ignoring it could change the result.
MODIFIER = re.compile(
    r"pred|uni|aligned|lo|ls|hi|hs|wide|l|r|wrap|clamp|(eq|ne|lt|le|gt|ge)u|approx|full|ftz|sat|satfinite|relu|NaN"
    r"|xorsign|r[nzmp]i?|rna|global|param|to|shared(::cta|::cluster)?|v[248]|nc|c[agsv]|L[12](::\w+)?|volatile|noftz"
    r"|cta|gpu|sys|gl|sc|relaxed|acquire|release|acq_rel|red|wait|async|bulk|bulk_group|prefetch|tensor|tile|[1-5]d"
    r"|commit_group|wait_group|wait_all|mbarrier(::complete_tx::bytes|::arrive::one)?|noinc|init|expect_tx|try_wait"
    r"|parity|trans|row|col|m\d+n\d+(k\d+)?|x\d+|mma|mma_async|ld|st|alloc|dealloc|commit|cta_group::1|kind::\w+"
    r"|(un)?pack::16b"
)

# Scheduler cycles, the pipe, its cycles, and the latency. Fractions stand for what ptxas usually fuses.
FREE = 0, "free", 0, 0
ISSUE = 1, "free", 0, 4
ADD = 0.8, "alu", 1, 4
LOGIC = 0.75, "alu", 1.5, 4
ALU = 1, "alu", 2, 5
FMA = 1, "fma", 1, 4
MULTIPLY = 1, "fma", 2, 5
SPECIAL = 1, "xu", 8, 24
DIVIDE = 18, "alu", 20, 120
ACROSS = 1, "free", 0, 26
FLOAT_COSTS = {
    **dict.fromkeys(("add", "sub", "mul", "fma", "mad"), FMA),
    **dict.fromkeys(("abs", "neg"), FREE),
    **dict.fromkeys(("min", "max", "copysign"), ALU),
    "div": (4, "xu", 8, 40),
}
INTEGER_COSTS = {
    **dict.fromkeys(("add", "sub", "shl"), ADD),
    **dict.fromkeys(("mul", "mad"), MULTIPLY),
    **dict.fromkeys(("div", "rem"), DIVIDE),
    **dict.fromkeys(("and", "or", "xor", "not"), LOGIC),
}


class Unsupported(NotImplementedError):
    pass


def assemble(function: ptx.Function, parameters: int) -> Assembly:
    """`parameters` is the address at which the kernel's arguments will lie."""
    assembler = Assembler(function, parameters)
    heads = {assembler.starts[each] for each in function.labels.values()}
    return link(assembler.code, assembler.constants, assembler.starts, heads)


def bits_of(kind: str) -> int:
    return 64 if kind in ("u64", "s64", "b64", "f64", "f32x2") else 32


class Assembler:
    """An operand is a pair (register, 32 or 64) until it is linked, or a constant's negative place."""

    def __init__(self, function: ptx.Function, parameters: int) -> None:
        self.function = function
        self.symbols = {name: parameters + at for name, (at, _) in function.parameters.items()}
        self.symbols |= {"global_smem": SHARED_BASE, "%tid.y": 0, "%tid.z": 0, "%cluster_ctarank": 0}
        self.constants: dict[tuple[Any, int], int] = {}
        self.pool_size = 0
        self.code: list[dict[str, Any]] = []
        self.starts: list[int] = []
        for statement in function.statements:
            self.statement = statement
            self.starts.append(len(self.code))
            try:
                self.translate(self.statement.name, self.statement.operands)
            except (Unsupported, KeyError, IndexError, ValueError) as error:
                raise Unsupported(f"the simulator does not model `{self.statement.text[:200]}`") from error
        self.starts.append(len(self.code))
        self.emit("RET", FREE)

    def register(self, name: str) -> tuple[Any, int] | None:
        if name in SPECIALS:
            return name, 32
        for scope in reversed(self.statement.scopes):
            for key in (name, name.rstrip("0123456789") + "<"):
                if kind := self.function.registers.get((scope, key)):
                    return (scope, name), bits_of(kind)
        return None

    def temporary(self, bits: int = 32) -> tuple[Any, int]:
        return object(), bits

    def constant(self, value: Any, bits: int = 32) -> int:
        if (value, bits) not in self.constants:
            self.constants[value, bits] = ~self.pool_size
            self.pool_size += bits // 32
        return self.constants[value, bits]

    def number(self, text: str) -> int:
        if text[:2] in ("0f", "0F"):
            return int(text[2:], 16)
        if re.fullmatch(r"-?\d+\.\d*(e-?\d+)?", text):
            return struct.unpack("I", struct.pack("f", float(text)))[0]
        return sum(self.symbols[t] if t in self.symbols else int(t.rstrip("U"), 0) for t in text.split("+"))

    def source(self, text: str, bits: int = 32) -> Any:
        found = self.register(text)
        if found is None:
            return self.constant(self.number(text) % 2**bits, bits)
        if found[1] != bits:
            resized = self.temporary(bits)
            self.emit("CVT", FREE, [resized], [found], type=f"u{bits}", origin=f"u{found[1]}")
            return resized
        return found

    def predicate(self, text: str) -> Any:
        if text.startswith("!"):
            flipped = self.temporary()
            self.emit("PLOGIC", FREE, [flipped], [self.predicate(text[1:])], mode="not")
            return flipped
        return self.register(text) or self.constant(2**32 - 1 if self.number(text) else 0)

    def results(self, text: str) -> list[Any]:
        return [self.register(name) or self.temporary() for name in re.split("[,|]", text.strip("{}"))]

    def sources(self, text: str, bits: int = 32) -> list[Any]:
        return [self.source(name, bits) for name in text.strip("{}").split(",")]

    def address(self, text: str, bits: int = 32) -> tuple[Any, int]:
        base, _, offset = text.strip("[]").partition("+")
        return self.source(base, bits), int(offset or "0", 0)

    def label(self, name: str) -> tuple[str, int]:
        scope = next(s for s in reversed(self.statement.scopes) if (s, name) in self.function.labels)
        return "statement", self.function.labels[scope, name]

    def emit(
        self, op: str, cost: tuple, results: Any = (), sources: Any = (), flags: Any = (), **fields: Any
    ) -> None:
        guard = self.statement.guard
        self.code.append(
            fields
            | dict(op=op, cost=cost, results=list(results), sources=list(sources), flags=set(flags))
            | dict(
                guard=self.register(guard.lstrip("!")), flip=guard.startswith("!"), statement=self.statement
            )
        )

    def translate(self, name: list[str], args: list[str]) -> None:
        op, whole = name[0], ".".join(name)
        kinds = [
            each for each in name[1:] if ALIASES.get(each, each).removesuffix("x2") in native.core().types
        ]
        known = all(
            each in kinds or each in native.core().modes or MODIFIER.fullmatch(each) for each in name[1:]
        )
        if not known and not whole.startswith(NO_EFFECT):
            raise Unsupported
        if "relu" in name:
            self.translate([each for each in name if each != "relu"], args)
            self.translate(["max", kinds[0]], [args[0], args[0], "0"])
            self.code[-1]["cost"] = FREE
        elif whole.startswith(NO_EFFECT):
            self.emit("NOP", ISSUE)
        elif name[-1] == "pred" and op in ("mov", "and", "or", "xor", "not"):
            cost = FREE if op in ("mov", "not") else (0.5, "alu", 1, 4)
            mode = "none" if op == "mov" else op
            self.emit("PLOGIC", cost, self.results(args[0]), map(self.predicate, args[1:]), mode=mode)
        elif op in ("ld", "st", "atom", "red", "cp", "mbarrier", "ldmatrix", "stmatrix", "prefetch"):
            self.memory(name, args, kinds)
        elif op in ("mma", "wgmma", "tcgen05"):
            self.tensor(name, args, kinds)
        elif op in ("mov", "cvta", "selp", "cvt", "setp"):
            self.scalar(name, args, kinds)
        elif op in ("shfl", "redux", "vote", "elect"):
            self.across(name, args, kinds)
        elif kinds and op not in ("bar", "barrier", "nanosleep"):
            self.arithmetic(name, args, *kinds)
        else:
            self.control(name, args)

    def typed(self, name: list[str], kind: str) -> dict[str, Any]:
        flags = {
            each
            for each in name
            if each in ("ftz", "sat", "satfinite", "NaN", "rz", "rm", "rp", "wrap", "xorsign")
        }
        flags |= {each[:2] for each in name if each in ("rzi", "rmi", "rpi")}
        flags |= {"integral"} if {"rni", "rzi", "rmi", "rpi"} & set(name) else set()
        if {"cc", "shiftamt"} & set(name) or ("abs" in name[1:] and "xorsign" not in name):
            raise Unsupported
        return {
            "type": ALIASES.get(kind, kind.removesuffix("x2")),
            "flags": flags | ({"x2"} if "x2" in kind else set()),
        }

    def arithmetic(self, name: list[str], args: list[str], kind: str, narrow: str = "") -> None:
        op, bits, fields, to = name[0], bits_of(kind), self.typed(name, kind), self.results(args[0])
        if kind[0] in "fb" and kind not in ALIASES:
            cost = FLOAT_COSTS.get(op, SPECIAL)
            sources = [self.source(each, bits) for each in args[1:]]
            # In mixed precision, only the addend is fp32.
            for place in range(len(sources) - 1) if narrow else ():
                sources[place], given = self.temporary(), sources[place]
                self.emit("CVT", FREE, [sources[place]], [given], type=kind, origin=narrow)
            return self.emit("FLOAT", cost, to, sources, mode="fma" if op == "mad" else op, **fields)
        if narrow or "x2" in kind or "sat" in name:
            raise Unsupported
        if "wide" in name:
            sizes = 32, 32, 64 if kind[1:] == "32" else 32
            return self.emit("WIDE", MULTIPLY, to, map(self.source, args[1:], sizes), **fields)
        if op in ("prmt", "lop3", "shf"):
            if op == "prmt" and len(name) > 2:
                raise Unsupported
            return self.emit(
                "BITS", ALU, to, map(self.source, args[1:]), mode=op + name[1] * (op == "shf"), **fields
            )
        whole = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}.get(op, 3)
        issue, pipe, cycles, latency = INTEGER_COSTS.get(op, ALU)
        times = bits // 32 * (2 if bits == 64 and op in ("mul", "mad", "div", "rem") else 1)
        sources = [self.source(a, bits if i < whole else 32) for i, a in enumerate(args[1:])]
        cost = issue * times, pipe, cycles * times, latency * min(times, 2)
        self.emit("INT", cost, to, sources, mode=op + "hi" * ("hi" in name), **fields)

    def scalar(self, name: list[str], args: list[str], kinds: list[str]) -> None:
        op, kind, to = name[0], kinds[0], self.results(args[0])
        bits, fields = bits_of(kind), self.typed(name, kind)
        if op == "cvt":
            origin = self.typed([], kinds[1])
            fields["flags"] |= {"from_x2"} if origin["flags"] else set()
            cost = FREE if kind[0] in "us" and kinds[1][0] == "u" else ALU
            cost = (
                SPECIAL
                if (kind[0] in "us") != (kinds[1][0] in "us") and kinds[1] not in ("s32", "u32")
                else cost
            )
            sources = [self.source(a, bits_of(kinds[1])) for a in args[1:]]
            if to[0][1] != bits:
                raise Unsupported
            self.emit("CVT", cost, to, sources, origin=origin["type"], **fields)
        elif op == "setp":
            mode = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name[1], name[1])
            fields["flags"] |= {"unordered"} if mode[2:] == "u" else set()
            if len(args) > 3 or (len(to) > 1 and "x2" not in kind):
                raise Unsupported
            self.emit(
                "SETP",
                ALU,
                to,
                [self.source(a, bits) for a in args[1:]],
                mode=mode.removesuffix("u"),
                **fields,
            )
        elif op == "selp":
            sources = self.source(args[1], bits), self.source(args[2], bits), self.predicate(args[3])
            self.emit("SELP", ALU, to, sources, type=f"u{bits}")
        elif args[1] in ("%globaltimer", "%clock64"):
            self.emit("CLOCK", ISSUE, to, flags={"in_order"})
        elif "," in args[0]:
            self.emit("UNPACK", FREE, to, self.sources(args[1], bits), **fields)
        elif "," in args[1]:
            self.emit("PACK", FREE if bits == 64 else LOGIC, to, self.sources(args[1]), **fields)
        else:
            self.emit("MOV", FREE, to, self.sources(args[1], bits), type=f"u{bits}")

    def across(self, name: list[str], args: list[str], kinds: list[str]) -> None:
        to = self.results(args[0])
        if name[0] == "elect":
            self.emit("ELECT", ISSUE, to)
        elif name[0] == "vote":
            self.emit("VOTE", ALU, to, [self.predicate(args[1])], mode=name[2])
        else:
            sources = map(self.source, args[1:])
            self.emit(name[0].upper(), ACROSS, to, sources, mode=name[2], **self.typed([], kinds[0]))

    def control(self, name: list[str], args: list[str]) -> None:
        op, flags = name[0], {"in_order"}
        if op == "bra":
            self.emit("BRA", ISSUE, flags=flags, number=self.label(args[0]))
        elif op == "brx":
            targets = [self.constant(self.label(each)) for each in self.function.jump_tables[args[1]]]
            self.emit("BRX", ISSUE, [], [self.source(args[0]), *targets], flags)
        elif op in ("bar", "barrier") and "cluster" not in name:
            to, vote = (self.results(args[0]), [self.predicate(args[-1])]) if "red" in name else ([], [])
            if to and "popc" not in name:
                raise Unsupported
            which, threads, *_ = *(args[1:-1] if to else args), "0"
            sources = self.source(which), self.source(threads), *vote
            self.emit("BAR", ISSUE, to, sources, flags, mode="arrive" if "arrive" in name else "sync")
        elif op in ("fence", "membar"):
            self.emit("FENCE", ISSUE, flags=flags | (set() if "cta" in name else {"release"}))
        else:
            op = {
                "ret": "RET",
                "exit": "RET",
                "trap": "TRAP",
                "griddepcontrol": "GRID_WAIT",
                "nanosleep": "SLEEP",
            }[op]
            self.emit(op, ISSUE, [], map(self.source, args), flags)

    def memory(self, name: list[str], args: list[str], kinds: list[str]) -> None:
        op, shared = name[0], any(each.startswith("shared") for each in name)
        if op == "cp":
            return self.copy(name, args)
        place = next(i for i, each in enumerate(args) if each.startswith("["))
        base, offset = self.address(args[place], 32 if shared else 64)
        to, rest = self.results(args[0]) if place else [], args[place + 1 :]
        if op == "mbarrier":
            mode = "expect" if "expect_tx" in name else "none"
            waits = name[1] == "try_wait" and "parity" in name
            others = {"init": "MBAR_INIT", "arrive": "MBAR_ARRIVE", "expect_tx": "MBAR_ARRIVE"}
            kind = "MBAR_WAIT" if waits else others[name[1]]
            fields = dict(mode=mode, offset=offset, number=int(name[1] == "arrive"))
            return self.emit(
                kind, ACROSS, to if waits else [], [base, *map(self.source, rest)], {"in_order"}, **fields
            )
        if op == "prefetch":
            return self.emit("PREFETCH", ISSUE, [], [base], {"in_order"}, offset=offset)
        fields, bits = self.typed([], kinds[0]), bits_of(kinds[0])
        fields["flags"] |= {"shared"} if shared else {"param"} if "param" in name else {"in_order"}
        fields["flags"] |= {each for each in ("release", "acquire") if each in name or "acq_rel" in name}
        fields["flags"] |= {"trans"} & set(name) | (
            {"past_l1"} if {"cg", "cv", "volatile", "relaxed"} & set(name) else set()
        )
        if "L2::cache_hint" in name:
            rest = rest[:-1]
        if op.endswith("matrix") and "m8n8" not in name:
            raise Unsupported
        if op in ("atom", "red"):
            op, fields["mode"] = "atom", next(each for each in name[1:] if each in native.core().modes)
        sources = [base, *(each for text in rest for each in self.sources(text, bits))]
        number = int((to[0][1] if to else bits) == 64)
        self.emit(
            op.upper(),
            FREE if "param" in name else ISSUE,
            to,
            sources,
            offset=offset,
            number=number,
            **fields,
        )

    def copy(self, name: list[str], args: list[str]) -> None:
        flags, args = {"in_order"}, args[:-1] if "L2::cache_hint" in name else args
        if name[2] in ("commit_group", "wait_all"):
            self.emit("CP_COMMIT", ISSUE)
        if name[2] in ("wait_group", "wait_all"):
            self.emit("CP_WAIT", ISSUE, flags=flags, number=int(args[0]) if args else 0)
        elif name[2] in ("cg", "ca"):
            (to, offset), (origin, number) = self.address(args[0]), self.address(args[1], 64)
            flags |= {"past_l1"} if name[2] == "cg" else set()
            self.emit(
                "CP",
                ISSUE,
                [],
                [to, origin, *map(self.source, args[2:])],
                flags,
                offset=offset,
                number=number,
            )
        elif name[2] == "mbarrier":
            base, offset = self.address(args[0])
            self.emit("MBAR_COPIES", ISSUE, [], [base], flags, offset=offset, number=int("noinc" in name))
        elif name[3:5] == ["prefetch", "L2"]:
            base, offset = self.address(args[0], 64)
            self.emit("PREFETCH", ISSUE, [], [base, self.source(args[1])], flags, offset=offset)
        elif name[3:4] == ["tensor"] and not any(
            "gather" in n or "scatter" in n or "im2col" in n for n in name
        ):
            loads = name[5].startswith("shared")
            tile, offset = self.address(args[not loads])
            tensor_map, at = ptx.split(args[loads].strip("[]"))
            barrier, number = self.address(args[2] if loads else "0")
            sources = tile, self.source(tensor_map, 64), *self.sources(at), barrier
            self.emit(
                "TMA_LOAD" if loads else "TMA_STORE", ISSUE, [], sources, flags, offset=offset, number=number
            )
        elif name[2] != "commit_group":
            raise Unsupported

    def tensor(self, name: list[str], args: list[str], kinds: list[str]) -> None:
        flags, verb = {"in_order"}, name[1]
        if name[0] == "mma" or verb == "mma_async":
            if kinds[0] not in ("f32", "s32") or "sp" in name or "block_scale" in name:
                raise Unsupported
            to, types = self.results(args[0]), {"type": kinds[1], "origin": kinds[2]}
        if name[0] == "mma":
            self.emit("MMA", (1, "free", 0, 26), to, [s for a in args[1:] for s in self.sources(a)], **types)
        elif verb == "mma_async":
            held, turns = args[1].startswith("{"), [each == "1" for each in args[6:]]
            if "-1" in args[4:6]:
                raise Unsupported
            flags |= {"a_in_registers"} if held else set()
            flags |= {flag for flag, turn in zip(("trans_b", "trans"), reversed(turns), strict=False) if turn}
            sources = (
                *self.sources(args[1], 32 if held else 64),
                self.source(args[2], 64),
                self.predicate(args[3]),
                *to,
            )
            self.emit("WGMMA", ISSUE, to, sources, flags, **types)
        elif name[0] == "wgmma":
            op = {"commit_group": "WG_COMMIT", "wait_group": "WG_WAIT"}[verb]
            self.emit(op, ISSUE, flags=flags, number=int(args[0]) if args else 0)
        elif verb == "dealloc":
            self.emit("TC_FREE", ISSUE, [], map(self.source, args), flags)
        elif verb == "mma" and len(args) == 5:
            (to, offset), held = self.address(args[0]), args[1].startswith("[")
            a, number = self.address(args[1], 32 if held else 64)
            sources = to, a, self.source(args[2], 64), self.source(args[3]), self.predicate(args[4])
            flags |= {"a_in_registers"} if held else set()
            self.emit("TC_MMA", ISSUE, [], sources, flags, mode=name[3][6:], offset=offset, number=number)
        elif verb in ("ld", "st"):
            base, offset = self.address(args[verb == "ld"])
            number = int(args[2 if verb == "ld" else 1]) if len(args) > 2 else 0
            flags |= {"pack16"} if any("16b" in each for each in name[5:]) else set()
            to, values = (self.results(args[0]), []) if verb == "ld" else ([], self.sources(args[-1]))
            self.emit(
                "TC_" + verb.upper(),
                ACROSS,
                to,
                [base, *values],
                flags,
                mode=name[4],
                offset=offset,
                number=number,
            )
        else:
            base, offset = self.address(args[0])
            op = {"alloc": "TC_ALLOC", "commit": "TC_COMMIT"}[verb]
            self.emit(op, ISSUE, [], [base, *map(self.source, args[1:])], flags, offset=offset, number=1)
