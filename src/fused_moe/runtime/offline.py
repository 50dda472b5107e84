"""Compiles the kernel for any card with no GPU, and reads what came out."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from fused_moe.config.backward import BackwardConfig
from fused_moe.config.config import Card, Config
from fused_moe.config.limits import REGISTERS_PER_SM, RESERVED_SHARED
from fused_moe.core.options import Options
from fused_moe.core.shapes import plain_call
from fused_moe.core.spec import Shape, Tensors, describe
from fused_moe.runtime import compat
from fused_moe.runtime.backward import launch as backward_launch
from fused_moe.runtime.backward.arguments import BackwardRequest
from fused_moe.runtime.backward.examples import Example
from fused_moe.runtime.backward.plans import operands
from fused_moe.runtime.launch import Launch


@dataclass(frozen=True)
class Resources:
    """What one program of a compiled kernel takes from an SM."""

    registers: int
    stack: int  # bytes; above 0 means spills
    shared: int
    resident: int  # programs that fit on an SM


@dataclass(frozen=True)
class _OfflineDriver:
    card: Card

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self) -> Card:
        return self.card  # Triton only keys its caches on this

    def get_current_stream(self, device: object) -> int:
        return 0


def compile_call(
    card: Card, config: Config, options: Options, tensors: Tensors, outputs: tuple[str, ...] = ("y",)
) -> Any:
    """The compiled kernel for a call."""
    with compat.triton_driver(_OfflineDriver(card)):
        return Launch(describe(options, tensors, outputs), tensors, config, card).compile(tensors)


def compile_backward(card: Card, config: BackwardConfig, example: Example) -> Any:
    """The compiled backward kernel for an example."""
    tensors, joined = operands(*example)
    request = BackwardRequest(example.spec, frozenset(example.wanted), joined, config, card)
    with compat.triton_driver(_OfflineDriver(card)):
        return backward_launch.Launch(request, tensors).compile()


def build(card: Card, shape: Shape, config: Config, tokens: int) -> Resources:
    """Compile the plain layer into Triton's disk cache. `tokens` matters to the few-token schedule only."""
    return resources(compile_call(card, config, *plain_call(shape, tokens)), card)


def resources(kernel: Any, card: Card) -> Resources:
    """Read them from the kernel's binary."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(kernel, "-res-usage")))
    registers, shared = int(usage["REG"]), kernel.metadata.shared
    by_registers = REGISTERS_PER_SM // (triton.cdiv(registers, 8) * 8 * 32 * kernel.metadata.num_warps)
    by_shared = (card.shared + RESERVED_SHARED) // (shared + RESERVED_SHARED)
    return Resources(registers, int(usage["STACK"]), shared, min(by_registers, by_shared))


def instructions(kernel: Any) -> list[str]:
    """The machine code, one instruction a line."""
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", _dump(kernel, "-sass"))


def _dump(kernel: Any, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        return subprocess.run([tool, flag, str(cubin)], check=True, capture_output=True, text=True).stdout
