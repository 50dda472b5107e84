"""A file of routes: the experts that a model chose on some texts."""

from pathlib import Path

import torch
from torch import Tensor

from fused_moe.checkpoints.safetensors.reader import open_file
from fused_moe.checks import require


def read_routes(path: Path) -> Tensor:
    """Expert ids [layers, tokens, top_k], with the texts joined in the order of their names.

    The safetensors file holds a tensor [layers, tokens, top_k] or [tokens, top_k] for each text.
    """
    with open_file(path) as file:
        texts = {name: file.get_tensor(name) for name in sorted(file.keys())}
    require(texts, f"{path} holds no tensors")
    for name, ids in texts.items():
        fits = ids.ndim in (2, 3) and ids.numel() and not (ids.is_floating_point() or ids.is_complex())
        require(fits, f"{path}: {name} must be integers of shape [layers, tokens, top_k]")
    parts = [ids.long().view(-1, *ids.shape[-2:]) for ids in texts.values()]
    require(len({ids.shape[::2] for ids in parts}) == 1, f"{path}: its tensors differ in layers or top_k")
    ids = torch.cat(parts, 1)
    require(ids.min() >= 0, f"{path} holds a negative expert id")
    require(ids.sort().values.diff().all(), f"{path}: a token chooses one expert twice")
    return ids
