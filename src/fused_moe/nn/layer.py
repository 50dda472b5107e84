"""`Layer`: what `warmup` and `Recorder` ask of a module that runs a whole MoE layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.core.call import Call
from fused_moe.core.options import Options
from fused_moe.runtime.dispatch import run


class Layer(nn.Module):
    """The base of `MoE`, of split layers and of patched blocks."""

    _route_hook: Callable[[Tensor], None] | None = None  # is given the expert ids of each call
    _graphed = False  # a CUDA graph holds a call, whose replays see no later hook or adapter slot

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_graphed": False})  # no graph holds a copy

    def example_calls(self, tokens: int) -> list[Call]:
        """The calls that `forward` makes for so many tokens, which `warmup` compiles."""
        raise NotImplementedError

    def _route_sizes(self) -> tuple[int, int]:
        """The number of routed experts that have matrices, here or elsewhere, and top_k."""
        raise NotImplementedError

    def _run_routed(
        self, options: Options, tensors: Mapping[str, Tensor | None], outputs: Sequence[str] = ("y",)
    ) -> list[Tensor]:
        """`run`, for the call that routes the layer's tokens."""
        if is_capturing(tensors["x"]):
            self._graphed = True
        if (hook := self._route_hook) is None:
            return run(options, tensors, outputs)
        asked = outputs if "ids" in outputs else (*outputs, "ids")
        results = run(options, tensors, asked)
        hook(results[asked.index("ids")])
        return results[: len(outputs)]


def is_capturing(x: object) -> bool:
    """Whether work on x goes into a CUDA graph of the caller's own, and not one of `torch.compile`."""
    on_gpu = getattr(x, "is_cuda", False)
    return on_gpu and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
