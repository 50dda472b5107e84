"""Runs token ids through a patched model, to learn what reaches each block and how much that matters."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_moe.checks import require
from fused_moe.core.options import Options
from fused_moe.core.spec import INTEGERS
from fused_moe.nn.calibration import Sample
from fused_moe.nn.layer import Layer


class _Seen(NamedTuple):
    """One call of one block."""

    block: int
    x: Tensor
    ids: Tensor
    weights: Tensor
    y: Tensor


def samples(model: nn.Module, blocks: Sequence[Layer], batches: Iterable[Any]) -> list[Sample]:
    """One for each block. A token's importance is the mean square of the next-token loss's gradient there.

    That puts the errors of all the layers on one scale, so that bits can move between them.
    """
    found: list[list[tuple[Tensor, ...]]] = [[] for _ in blocks]
    with torch.inference_mode(False), torch.enable_grad(), _watching(model, blocks) as calls:
        for batch in batches:
            loss = _loss(model, batch)
            slopes = (
                torch.autograd.grad(loss, [call.y for call in calls], materialize_grads=True) if calls else ()
            )
            for call, slope in zip(calls, slopes, strict=True):
                parts = call.x, call.ids, call.weights, slope.float().square().mean(-1, keepdim=True)
                found[call.block].append(tuple(each.detach().flatten(0, -2) for each in parts))
            calls.clear()
    require(all(found), f"calibration reached only {sum(map(bool, found))} of the {len(found)} MoE blocks")
    joined = (map(torch.cat, zip(*found.pop(0), strict=True)) for _ in blocks)
    result = [Sample(x, ids, weights, importance[:, 0]) for x, ids, weights, importance in joined]
    require(
        all(each.isfinite().all() for sample in result for each in sample), "calibration gave NaN or infinity"
    )
    return result


def _loss(model: nn.Module, batch: Tensor | Mapping[str, Tensor]) -> Tensor:
    given = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    ids = given.get("input_ids")
    fits = isinstance(ids, Tensor) and ids.dtype in INTEGERS and ids.ndim in (1, 2) and ids.shape[-1] > 1
    require(
        fits, "each batch of a model's calibration must be token ids [batch, length], of length 2 or more"
    )
    embedding = model.get_input_embeddings().weight  # type: ignore[operator]
    call = {
        name: torch.atleast_2d(given[name]).to(embedding.device, copy=True)
        for name in given
        if name != "labels"
    }
    ids = call["input_ids"]
    require(((ids >= 0) & (ids < len(embedding))).all(), f"token ids must be from 0 to {len(embedding) - 1}")
    logits = getattr(model(**call, use_cache=False), "logits", None)
    require(logits is not None and logits.ndim == 3, "calibration needs a model that predicts the next token")
    assert logits is not None
    kept = call.get("attention_mask", torch.ones_like(ids)).bool()
    targets = ids[:, 1:].long().where(kept[:, 1:] & kept[:, :-1], -100).to(logits.device)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets.flatten(), reduction="sum")


@contextmanager
def _watching(model: nn.Module, blocks: Sequence[Layer]) -> Iterator[list[_Seen]]:
    """Note each call of a block. Meanwhile the model is frozen and has no dropout."""
    calls: list[_Seen] = []

    def run(
        index: int, options: Options, tensors: Mapping[str, Any], outputs: Sequence[str] = ("y",)
    ) -> list[Tensor]:
        asked = tuple(dict.fromkeys((*outputs, "ids", "weights")))
        results = dict(zip(asked, Layer._run_routed(blocks[index], options, tensors, asked), strict=True))
        y = results["y"] if results["y"].requires_grad else results["y"].requires_grad_()
        calls.append(_Seen(index, tensors["x"], results["ids"], results["weights"], y))
        return [y.clone() if name == "y" else results[name] for name in outputs]  # the model may add in place

    trained = [each for each in model.parameters() if each.requires_grad]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval().requires_grad_(False)
        for index, block in enumerate(blocks):
            vars(block)["_run_routed"] = partial(run, index)
        yield calls
    finally:
        for block in blocks:
            vars(block).pop("_run_routed", None)
        for parameter in trained:
            parameter.requires_grad_()
        for module, training in modes.items():
            module.training = training
