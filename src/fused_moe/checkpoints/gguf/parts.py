"""Which files make up a GGUF model, and what they hold together."""

import re
from pathlib import Path

from fused_moe.checkpoints.gguf.stored import MAGIC, Stored
from fused_moe.checkpoints.settings import Settings
from fused_moe.checkpoints.sources import CONFIG
from fused_moe.checks import require
from fused_moe.core.files import Source, local_path

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(source: Source) -> bool:
    """Whether `source` is a GGUF file, or a folder that holds some and no safetensors checkpoint."""
    path = local_path(source)
    if path.is_dir():
        return bool(_first_parts(path)) and not ((path / CONFIG).exists() and any(path.glob("*.safetensors")))
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:  # caches name their files by a hash
        return file.read(4) == MAGIC


def read_model(source: Source) -> tuple[Settings, dict[str, Stored]]:
    """A model's metadata and its tensors by name, given any of its files or their folder."""
    from fused_moe.checkpoints.gguf.container import read_header

    path = _any_part(source)
    given = read_header(path)
    count = Settings(str(path), {"split.count": 0} | given[0]).count_or_zero("split.count")
    if count <= 1:
        headers = [given]
    else:
        headers = [given if part == path else read_header(part) for part in _parts(path, count)]
        for number, (metadata, _) in enumerate(headers):
            found = metadata.get("split.no"), metadata.get("split.count")
            require(found == (number, count), f"{_part(path, number)} is not part {number + 1} of {count}")
    tensors: dict[str, Stored] = {}
    for tensor in (tensor for _, held in headers for tensor in held):
        require(tensors.setdefault(tensor.name, tensor) is tensor, f"{source} holds {tensor.name} twice")
    return Settings(str(source), headers[0][0]), tensors


def _any_part(source: Source) -> Path:
    path = local_path(source)
    if path.is_dir():
        models = _first_parts(path)
        names = ", ".join(model.name for model in models)
        require(len(models) == 1, f"{source} holds {len(models)} GGUF models; name one of them: {names}")
        return models[0]
    if not path.is_file():
        raise FileNotFoundError(f"{source} is no file here; a GGUF file on the hub must be downloaded first")
    return path


def _first_parts(folder: Path) -> list[Path]:
    """One file of each model. Vision projectors, importance matrices and hidden files are no models."""
    models: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() == ".gguf" and not re.search(r"^\.|mmproj|(^|[.])imatrix[._]", file.name):
            models.setdefault(_PART.sub(r"\1 \2", file.name), file)
    return list(models.values())


def _parts(path: Path, count: int) -> list[Path]:
    match = _PART.fullmatch(path.name)
    require(
        match and int(match[2]) == count,
        f"{path} is one of {count} parts, so it must be named like model-00001-of-{count:05}.gguf",
    )
    parts = [_part(path, number) for number in range(count)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise FileNotFoundError(f"{path} is one of {count} parts, and its folder lacks {', '.join(missing)}")
    return parts


def _part(path: Path, number: int) -> Path:
    return path.with_name(_PART.sub(rf"\1-{number + 1:05}-of-\2\3", path.name))
