"""The auxiliary loss that spreads tokens over the experts: E * sum(f_i * p_i)."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fused_moe.checks import require, require_choice, require_count
from fused_moe.core.options import SCORES
from fused_moe.core.spec import INTEGERS
from fused_moe.reference.routing import LOG_SCORES
from fused_moe.runtime import compat


def balance_loss(
    logits: Tensor, ids: Tensor, mask: Tensor | None = None, *, score: str = "softmax", null_experts: int = 0
) -> Tensor:
    """The loss of one micro-batch, from a layer's logits [..., E] and ids [..., k]. An even load gives k.

    f_i is the share of tokens that chose expert i, and p_i its mean score, a token's scores adding up to 1.

    mask          one value a token, zero for padding. A token whose ids are all -1 is padding too
    null_experts  so many of the last experts are one pool: each has the mean of their f
    """
    counts, scores = _tally(logits, ids, mask, score, null_experts)
    return _loss(counts, scores / counts[-1].clamp(min=1), null_experts)


class GlobalBalance(nn.Module):
    """`balance_loss` of one layer, with f counted over the global batch. Every rank must make every call.

    steps  the micro-batches of one optimiser step. Each call adds to the counts, and then they start again
    group  the ranks that share the batch; by default all, where torch.distributed is initialised
    """

    def __init__(
        self,
        steps: int = 1,
        group: "dist.ProcessGroup | None" = None,
        *,
        score: str = "softmax",
        null_experts: int = 0,
    ) -> None:
        super().__init__()
        require_count("steps", steps)
        self.steps, self.group, self.score, self.null_experts = steps, group, score, null_experts
        self.reset()

    def reset(self) -> None:
        """Start a new global batch, as after a step with fewer micro-batches."""
        self._seen = 0
        # No buffers: DDP would overwrite them with rank 0's, and they do not belong in a checkpoint.
        self._counts = self._tokens = self._own = torch.zeros(())
        self._awaited = self._overtaken = False

    def forward(self, logits: Tensor, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """As `balance_loss`. In eval mode it is just that."""
        if not self.training:
            return balance_loss(logits, ids, mask, score=self.score, null_experts=self.null_experts)
        counts, scores = _tally(logits, ids, mask, self.score, self.null_experts)
        if not compat.in_backward():
            self._add(counts)
        else:
            self._check_repeat(counts)
        # These hooks bypass activation checkpointing, which would recompute with a later call's counts.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return _loss(self._counts, scores / self._tokens, self.null_experts)

    def _check_repeat(self, counts: Tensor) -> None:
        """A reentrant checkpoint repeats the call in the backward pass, and needs its counts unchanged."""
        self._awaited = False
        if self._overtaken and not torch.equal(counts, self._own):
            raise RuntimeError(
                "GlobalBalance was called again before a reentrant checkpoint's backward pass; "
                "pass use_reentrant=False"
            )

    def _add(self, counts: Tensor) -> None:
        reentrant = not torch.is_grad_enabled()  # such a checkpoint runs its first pass without a graph
        self._overtaken, self._awaited = reentrant and self._awaited, reentrant
        ranks, self._own = 1, counts.clone()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(counts, group=self.group)
            ranks = dist.get_world_size(self.group)
        self._counts = self._counts + counts if self._seen else counts
        self._seen = (self._seen + 1) % self.steps
        # Gradients are averaged over the ranks, so this weighs tokens equally however they are spread.
        self._tokens = counts[-1].clamp(min=1).float() / ranks


def count_routes(ids: Tensor, experts: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each expert's tokens among int64 ids [T, k], and [T, 1] whether a token chose any. It does not sync."""
    chosen = (ids >= 0) & (ids < experts)
    if mask is not None:
        chosen &= mask.reshape(-1, 1).to(ids.device) != 0
    counts = ids.new_zeros(experts).scatter_add(0, ids.where(chosen, 0).flatten(), chosen.flatten().long())
    return counts, chosen.any(-1, keepdim=True)


def _tally(logits: Tensor, ids: Tensor, mask: Tensor | None, score: str, nulls: int) -> tuple[Tensor, Tensor]:
    """The tokens of each expert followed by the number of all, and the sum of each expert's scores."""
    _check(logits, ids, mask, score, nulls)
    experts, ids = logits.shape[-1], ids.reshape(-1, ids.shape[-1]).long()
    counts, real = count_routes(ids, experts, mask)
    scores = LOG_SCORES[score](logits.reshape(-1, experts).float().where(real, 0)).softmax(-1)
    return torch.cat((counts, real.sum(0))), (scores * real).sum(0)


def _loss(counts: Tensor, mean_scores: Tensor, nulls: int) -> Tensor:
    shares = counts[:-1].float() / counts[-1].clamp(min=1)
    if nulls:
        shares = torch.cat((shares[:-nulls], shares[-nulls:].mean().expand(nulls)))
    return len(shares) * (shares * mean_scores).sum()


def _check(logits: Tensor, ids: Tensor, mask: Tensor | None, score: str, nulls: int) -> None:
    require_choice("score", score, SCORES)
    for name, tensor in (("logits", logits), ("ids", ids)):
        require(isinstance(tensor, Tensor), f"{name} must be one layer's tensor; got {type(tensor).__name__}")
        require(tensor.ndim and tensor.shape[-1], f"{name} must have a last axis that is not empty")
    require(logits.is_floating_point(), f"logits must be floats; got {logits.dtype}")
    require(ids.dtype in INTEGERS, f"ids must be int32 or int64; got {ids.dtype}")
    tokens = logits.shape[:-1].numel()
    require(ids.shape[:-1].numel() == tokens, "ids must have one row for each row of logits")
    require(mask is None or mask.numel() == tokens, "mask must have one value for each row of logits")
    pool = type(nulls) is int and 0 <= nulls < logits.shape[-1]
    require(pool, f"null_experts must be an integer from 0 to E - 1; got {nulls!r}")
