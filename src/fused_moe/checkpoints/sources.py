"""Where a checkpoint's files are: in a folder, or on the hub, which is asked only for the files in use."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath

from fused_moe.checkpoints.safetensors.reader import open_file
from fused_moe.checkpoints.settings import Settings, read_json
from fused_moe.checks import require
from fused_moe.core.files import Source, local_path

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(source), revision
        self._folder = local_path(source)
        self._paths: dict[str, Path] = {}
        if self._folder.exists():
            require(revision is None, f"revision applies to hub ids, and {self.name} is on this machine")
            self._fetch: Callable[[str], Path] = self._find
        elif isinstance(source, str) and _is_hub_id(source):
            self._fetch = self._download
        else:
            raise FileNotFoundError(f"{self.name!r} is no file, folder or hub id")

    def config(self) -> Settings:
        return read_json(self._folder if self._folder.is_file() else self.path(CONFIG))

    def optional_json(self, file: str) -> Settings | None:
        try:
            return read_json(self.path(file))
        except FileNotFoundError:
            return None

    def path(self, file: str) -> Path:
        if file not in self._paths:
            self._paths[file] = self._fetch(file)
        return self._paths[file]

    def files_by_tensor(self) -> dict[str, str]:
        # As in transformers, a single file wins over an index that an earlier save left behind.
        try:
            return dict.fromkeys(open_file(self.path(_SINGLE)).keys(), _SINGLE)
        except FileNotFoundError:
            pass
        try:
            index = read_json(self.path(_INDEX))
        except FileNotFoundError as error:
            message = f"found neither {_SINGLE} nor {_INDEX}, and pickled weights are never read: {error}"
            raise FileNotFoundError(message) from error
        files = index.section("weight_map")
        require(files, f"{index.origin} has no weight_map")
        for file in files.values():
            inside = isinstance(file, str) and not PurePath(file).anchor and ".." not in PurePath(file).parts
            require(inside, f"{index.origin} lists {file!r}, which is not a file of the checkpoint")
        return files

    def _find(self, file: str) -> Path:
        folder = self._folder.parent if self._folder.is_file() else self._folder
        if not (path := folder / file).is_file():
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except (
            errors.EntryNotFoundError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ) as error:
            message = f"{self.name} is no folder here, and the hub did not give its {file}: {error}"
            raise FileNotFoundError(" ".join(message.split())) from error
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
