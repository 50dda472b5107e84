"""Which files make up a GGUF model."""

from fused_moe.checkpoints.sources import CONFIG, Source, local_path


def claims(source: Source) -> bool:
    """Whether `source` is a .gguf file, or a folder that holds some and no safetensors."""
    path = local_path(source)
    if not path.is_dir():
        return path.suffix.lower() == ".gguf"
    suffixes = {file.suffix.lower() for file in path.iterdir()}
    return ".gguf" in suffixes and not (".safetensors" in suffixes and (path / CONFIG).exists())
