"""The experts' backward pass of an example call, to compile or to time."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_moe.core.call import Call
from fused_moe.core.roles import SAVED
from fused_moe.core.spec import Spec
from fused_moe.reference.backward.layer import of_experts, saved_outputs, wanted_of
from fused_moe.runtime.backward import plans

_TRAINED = ("x", "logits", "weights")  # they come from the model's earlier layers, so they are taken to train


class Example(NamedTuple):
    """The arguments of `plans.experts`."""

    spec: Spec
    tensors: dict[str, Tensor]
    wanted: list[str]

    def plan(self) -> Any:
        """Its plan, made afresh."""
        tensors, joined = plans.operands(*self)
        return plans.make(self.spec, tensors, self.wanted, joined)


def example(call: Call, trained: Collection[str], device: Any = "meta") -> Example:
    """For a call with experts whose inputs and `trained` tensors need gradients.

    What the forward pass would save, and the gradient of y, are uninitialised tensors on `device`.
    """
    spec, x = call.describe(), call.tensors["x"]
    names = ["ids", "weights", "y", *(name for name in SAVED if name in saved_outputs(spec.names))]
    types = replace(spec, outputs=tuple(names)).output_types((len(x),))
    by_token = {
        "d_y" if name == "y" else name: torch.empty(size, dtype=dtype, device=device)
        for name, (size, dtype) in zip(names, types, strict=True)
    }
    if "shared_router" in spec.names:
        by_token["shared_weights"] = torch.empty(len(x), 1, dtype=torch.float32, device=device)
    wanted = of_experts(spec, wanted_of(call.tensors, {*_TRAINED, *trained}))
    return Example(spec, {name: each.detach() for name, each in call.tensors.items()} | by_token, wanted)
