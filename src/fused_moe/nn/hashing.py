"""Routes by a table of each token's experts, as the first layers of DeepSeek-V4 do."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_moe.core.call import Call, by_token, example_routes
from fused_moe.core.options import Options
from fused_moe.runtime.dispatch import run


@dataclass(frozen=True)
class HashRouter:
    """The table chooses the experts, and their logits only weigh them."""

    rule: Options

    @classmethod
    def of(cls, options: Options) -> Self:
        """With the routing rule of a layer that has these options."""
        return cls(Options(options.top_k, options.score, options.renormalize, options.epsilon, options.scale))

    def __call__(self, logits: Tensor, table: Tensor, input_ids: Tensor | None) -> dict[str, Tensor]:
        """A call's `ids` and `weights`."""
        if input_ids is None:
            raise ValueError("this block chooses experts by a hash of each token's id, so it needs input_ids")
        ids = F.embedding(by_token("input_ids", "integer", input_ids, logits)[..., 0], table).long()
        # Among top_k logits the rule chooses all, so it only sorts and weighs them.
        order, weights = run(self.rule, {"logits": logits.gather(-1, ids)}, ("ids", "weights"))
        return {"ids": ids.gather(-1, order.long()), "weights": weights}

    def example_calls(self, call: Call) -> list[Call]:
        """For `warmup`: the layer's `call` as it is with these routes, and the call that makes them."""
        routes = example_routes(call.tensors["x"], self.rule.top_k, torch.int64)
        tensors = {name: each for name, each in call.tensors.items() if name != "logits"} | routes
        return [
            Call(call.options, tensors),
            Call(self.rule, {"logits": routes["weights"]}, ("ids", "weights")),
        ]
