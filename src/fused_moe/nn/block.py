"""`Block`: a model's MoE block that is more than one launch, with torch ops around its routed experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_moe.checkpoints.layer import Outside
from fused_moe.checks import require
from fused_moe.core.call import Call, Matrix
from fused_moe.core.options import Options
from fused_moe.core.roles import OUTSIDE, ROUTED, SHARED
from fused_moe.formats.packed import Packed
from fused_moe.nn.hashing import HashRouter
from fused_moe.nn.moe import MoE

_ROUTES = ("logits", "ids", "weights")


class Block(nn.Module):
    """What `load` returns where one launch is not the whole block. A part that a model lacks is None.

    experts      a `MoE`: the launch of the routed experts, and of whatever else fits in it
    shared       a `MoE` of one expert, where the shared one has another hidden size or activation
    latent_in, latent_norm, latent_out  the experts' input is `latent_in @ x`, and their sum is projected back
    router_norm  the router reads `router_input`, RMS-normalised and multiplied by this over sqrt(H)
    hash_table   [vocabulary, top_k]: each token's experts, by its id
    router       here, and not in `experts`, if any of the last three is there
    """

    router: Tensor | None
    router_norm: Tensor | None
    latent_in: Tensor | None
    latent_norm: Tensor | None
    latent_out: Tensor | None
    hash_table: Tensor | None

    def __init__(
        self, options: Options, tensors: Mapping[str, Matrix], dtype: torch.dtype | None, outside: Outside
    ) -> None:
        super().__init__()
        inner: dict[str, Any] = dict(tensors)
        own = {name: inner.pop(name, None) for name in OUTSIDE}
        own["router"] = inner.pop("router") if any(each is not None for each in own.values()) else None
        apart = own["latent_in"] is not None or outside.shared_activation != options.activation
        pairs = zip(ROUTED.matrices, SHARED.matrices, strict=True)
        shared = {name: _as_one_expert(inner.pop(its)) for name, its in pairs if apart and its in inner}
        self.experts = MoE.from_tensors(options, inner, dtype)
        alone = Options(1, activation=outside.shared_activation)
        self.shared = MoE.from_tensors(alone, shared, dtype) if shared else None
        self.epsilon, self._hash = outside.epsilon, HashRouter.of(options)
        if (table := own.pop("hash_table")) is not None:
            valid = not table.is_floating_point() and bool(
                ((table >= 0) & (table < len(own["router"]))).all()
            )
            require(valid, f"the hash table must hold expert ids from 0 to {len(own['router']) - 1}")
        self.register_buffer("hash_table", None if table is None else table.long())
        for name, tensor in own.items():
            if tensor is not None and name in ("latent_in", "latent_out"):
                tensor = tensor.to(self.experts.dtype)  # a quantised one was decoded to fp32
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))

    def forward(
        self, x: Tensor, *, router_input: Tensor | None = None, input_ids: Tensor | None = None, **inputs: Any
    ) -> Any:
        """Run the block on x [..., H]. The other keywords are those of `MoE.forward`.

        router_input  like x; Gemma 4's router reads the residual stream, and its experts a norm of that
        input_ids     [...]; a hashed layer of DeepSeek-V4 chooses experts by them
        """
        unused = router_input is not None and self.router_norm is None
        require(not unused, "this block's router reads x, so it takes no router_input")
        if self.router is not None and all(inputs.get(name) is None for name in _ROUTES):
            inputs |= self._routes(self.router, x, router_input, input_ids)
        result = self.experts(x if self.latent_in is None else F.linear(x, self.latent_in), **inputs)
        y, *others = result if inputs.get("outputs") else (result,)
        if self.latent_norm is not None:
            y = self._normalize(y, self.latent_norm).to(y.dtype)
        if self.latent_out is not None:
            y = F.linear(y, self.latent_out)
        if self.shared is not None:
            logits = x.new_zeros(*x.shape[:-1], 1, dtype=torch.float32)
            y = y + self.shared(x, logits=logits, valid=inputs.get("valid"))
        return (y, *others) if others else y

    def _routes(
        self, router: Tensor, x: Tensor, router_input: Tensor | None, input_ids: Tensor | None
    ) -> dict[str, Tensor]:
        if self.router_norm is not None:
            if router_input is None or router_input.shape != x.shape:
                raise ValueError("this block needs router_input, the residual stream, in the shape of x")
            x = self._normalize(router_input, self.router_norm) * x.shape[-1] ** -0.5
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(x.float(), router.float())
        return (
            {"logits": logits} if self.hash_table is None else self._hash(logits, self.hash_table, input_ids)
        )

    def _normalize(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight.float(), self.epsilon)

    def example_calls(self, tokens: int) -> list[Call]:
        """The routed experts' call, for `warmup`."""
        calls = self.experts.example_calls(tokens)
        return calls if self.hash_table is None else self._hash.example_calls(calls[0])

    def extra_repr(self) -> str:
        return ", ".join(name for name in ("router", *OUTSIDE) if getattr(self, name) is not None)


def _as_one_expert(matrix: Tensor | Packed) -> Tensor | Packed:
    if isinstance(matrix, Tensor):
        return matrix[None]
    return replace(matrix, planes={name: plane[None] for name, plane in matrix.planes.items()})
