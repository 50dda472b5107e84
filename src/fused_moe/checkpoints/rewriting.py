"""Rewrites a model's checkpoint with other experts, holding one layer at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from fused_moe.checkpoints.model import Experts, ExpertWriter, ModelFiles, spelled
from fused_moe.checkpoints.sources import CONFIG
from fused_moe.checks import require
from fused_moe.core.files import Source, local_path, staged, writing

_SHARD_BYTES = 1 << 30  # of the tensors outside the experts
_COMPANIONS = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "LICENSE",
)  # fmt: skip


def require_vacant(out: Source) -> Path:
    """The folder to write, which must be new or empty."""
    folder = local_path(out).resolve()
    vacant = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(vacant, f"{out} exists and is not an empty folder; not overwriting it")
    return folder


def rewrite(files: ModelFiles, layers: Iterable[tuple[int, Experts]], out: Source) -> int:
    """Write a folder, which appears only when it is whole, and return the bytes of its tensors.

    `layers` gives the experts of every MoE layer, all in the same formats.
    """
    from safetensors.torch import save_file

    folder, prefixes, writer = require_vacant(out), files.layers(), None
    family = spelled(files.family, next(iter(prefixes.values()), ""), files.reader.shapes)
    folder.parent.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    sizes: list[int] = []

    def write(tensors: dict[str, Tensor]) -> None:
        file = f"model-{len(sizes) + 1:05}.safetensors"
        save_file(tensors, draft / file, {"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / file)  # safetensors makes its files private
        places.update(dict.fromkeys(tensors, file))
        sizes.append(sum(tensor.nbytes for tensor in tensors.values()))

    with writing(out), staged(folder.parent) as draft:
        draft.mkdir()
        (draft / CONFIG).touch()
        for index, experts in layers:
            writer = writer or ExpertWriter(family, [experts])
            write(dict(writer.tensors(index, prefixes[index], experts)))
        if writer is None:
            raise ValueError(f"{files.checkpoint.name} has no MoE layer")
        for shard in _others(files):
            write(shard)
        config = {
            **files.checkpoint.config().values,
            "quantization_config": writer.config(files.reader.shapes),
        }
        listing = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
        for name, values in ((CONFIG, config), ("model.safetensors.index.json", listing)):
            (draft / name).write_text(json.dumps(values, indent=2) + "\n")
        for name in _COMPANIONS:
            if path := files.checkpoint.optional(name):
                shutil.copyfile(path, draft / name)
        draft.replace(folder)
    return sum(sizes)


def _others(files: ModelFiles) -> Iterator[dict[str, Tensor]]:
    """Shards of the other tensors."""
    shard, size = {}, 0
    for name, lazy in files.others({}).items():
        shard[name] = tensor = lazy[...]
        if (size := size + tensor.nbytes) >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
