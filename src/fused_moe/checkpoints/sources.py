"""Where a checkpoint's files are: in a folder, or on the hub, which is asked only for the files in use."""

import os
from pathlib import Path

from fused_moe.checkpoints.settings import Settings, read_settings
from fused_moe.checks import require
from fused_moe.core.files import Source, local_path

CONFIG = "config.json"


class Checkpoint:
    """A folder, a file in one, or a hub id."""

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(source), revision
        self._folder = local_path(source)
        self._paths: dict[str, Path] = {}
        self.is_local = self._folder.exists()
        if self.is_local:
            require(revision is None, f"revision applies to hub ids, and {self.name} is on this machine")
        elif not (isinstance(source, str) and _is_hub_id(source)):
            raise FileNotFoundError(f"{self.name!r} is no file, folder or hub id")

    def config(self) -> Settings:
        """config.json, or the file that was named."""
        return read_settings(self._folder if self._folder.is_file() else self.path(CONFIG))

    def optional(self, file: str) -> Path | None:
        """As `path`, or None."""
        try:
            return self.path(file)
        except FileNotFoundError:
            return None

    def path(self, file: str) -> Path:
        """Of one of its files, which is downloaded if need be."""
        if file not in self._paths:
            self._paths[file] = self._find(file) if self.is_local else self._download(file)
        return self._paths[file]

    def _find(self, file: str) -> Path:
        folder = self._folder.parent if self._folder.is_file() else self._folder
        if not (path := folder / file).is_file():
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as e:
            message = f"{self.name} is no folder here, and the hub did not give its {file}: {e}"
            raise FileNotFoundError(" ".join(message.split())) from e
        if file == CONFIG:
            self._revision = path.parent.name  # its commit, so that a push cannot mix two versions
        return path


def _is_hub_id(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return not text.endswith((".safetensors", ".json"))
