"""Users' files. A save leaves the old contents or the new, even if it is killed, and spares foreign files."""

import contextlib
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec

from fused_moe.checks import blaming, require, require_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Source = str | os.PathLike[str]
T = TypeVar("T")

MAX_BYTES = 1 << 28  # of a file that is read whole
# A save writes a draft in a staging folder beside its target, and holds a lock in there while it lives.
_STAGING, _LOCK, _DRAFT = ".saving-", "lock", "draft"


class Kind(NamedTuple):
    """What a save writes, and so the only thing that it may replace."""

    name: str
    recognises: Callable[[Path], object]  # false, or a ValueError, for any other file


def local_path(source: Source) -> Path:
    """A path as a user typed it, with ~ expanded."""
    require(os.fspath(source), "the path is empty")
    return Path(os.path.expanduser(source))


def read_as(path: Source, schema: type[T], limit: int = MAX_BYTES) -> T:
    """A JSON file as any type that msgspec decodes. A ValueError names the file and the key."""
    file = local_path(path)
    with blaming(path):
        require(file.stat().st_size <= limit, f"such a file has at most {limit} bytes")
        return decode(file.read_bytes(), schema)


def decode(text: str | bytes, schema: type[T]) -> T:
    """JSON as any type that msgspec decodes. A ValueError names the key."""
    try:
        # msgspec's own parser refuses byte-order marks, UTF-16 and NaN, and allows a key twice.
        return convert(json.loads(text, object_pairs_hook=_unique), schema)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def convert(value: object, schema: type[T]) -> T:
    """The same for JSON that has been parsed."""
    try:
        return msgspec.convert(value, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a key that appears twice. `json` would keep the last in silence."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in values, f"the key {key!r} appears twice")
        values[key] = value
    return values


def require_writable(path: Source, kind: Kind | None = None) -> Path:
    """The file that a save to `path` would replace. Call it before spending time on the contents."""
    target = Path(os.path.realpath(local_path(path)))
    writable = target.parent.is_dir() and os.access(target.parent, os.W_OK)
    require(writable, f"cannot write {path}: no writable folder {target.parent}")
    require(target.is_file() or not os.path.lexists(target), f"cannot write {path}: it is not a plain file")
    if kind and target.exists() and target.stat().st_size:
        with contextlib.suppress(ValueError):
            if kind.recognises(target):
                return target
        raise ValueError(f"{path} exists and holds no {kind.name}; not overwriting it")
    return target


@contextlib.contextmanager
def writing(path: Source) -> Iterator[None]:
    """Make an error in writing name `path`. Left alone, a full disk's names a draft, or no file at all."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def replacing(path: Source, kind: Kind | None = None) -> Iterator[Path]:
    """A draft to write. If the block succeeds, it takes the place and the permissions of `path`."""
    target = require_writable(path, kind)
    with writing(path), staged(target.parent) as draft:
        with _drafting(draft, target):
            yield draft
        draft.replace(target)


def replace_together(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Replace files that make sense only as a set. The caller must be `taking_turns`.

    A rename is atomic for only one name. So each file first becomes a symlink through the one link `current`,
    which leads to the old contents, and a single rename points `current` at the new ones. The symlinks then
    become plain files again.
    """
    with writing(folder), staged(folder) as new:
        new.mkdir()
        for name, content in contents.items():
            with _drafting(new / name, folder / name):
                (new / name).write_bytes(content)
        first, *others = contents
        if others and _link(folder, new.parent, [first, *others]):
            (new.parent / "next").replace(new.parent / "current")
            return
        for name in others:  # with no links, a set that lacks a file is the worst that a kill can leave
            (folder / name).unlink(missing_ok=True)
        for name in contents:
            (new / name).replace(folder / name)


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Make and lock a folder, for a save that reads what it replaces."""
    from filelock import FileLock

    with contextlib.ExitStack() as held:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / ".lock"))
        yield


def _is_chart(path: Path) -> bool:
    return path.stat().st_size <= MAX_BYTES and b"https://matplotlib.org" in path.read_bytes()


CHART = Kind("chart", _is_chart)  # Matplotlib signs its files
CHART_SUFFIXES = (".png", ".svg", ".pdf")


def require_chart(path: Path, what: str) -> None:
    """Raise a ValueError unless a chart, which it calls `what`, can be drawn and written there."""
    require_choice(f"the suffix of {what}", path.suffix.lower(), CHART_SUFFIXES)
    require(importlib.util.find_spec("matplotlib"), f"{what} needs matplotlib: pip install matplotlib")
    require_writable(path, CHART)


def save_figure(figure: "Figure", path: Source, **options: Any) -> None:
    """Write a chart in the format of its suffix. It replaces only a chart."""
    with replacing(path, CHART) as draft:
        figure.savefig(draft, format=Path(path).suffix[1:].lower() or None, **options)


@contextlib.contextmanager
def _drafting(draft: Path, target: Path) -> Iterator[None]:
    draft.touch()
    mode = (target if target.exists() else draft).stat().st_mode
    yield
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.chmod(mode)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A path for a draft. Those that killed saves left in `folder` go first, as they may fill the disk."""
    from filelock import FileLock

    for draft in folder.glob(f"{_STAGING}*/{_DRAFT}"):
        # A live save holds its lock, and another user's is not ours to take.
        with contextlib.suppress(OSError), FileLock(draft.with_name(_LOCK), timeout=0):
            _replace_links(draft.parent)
            shutil.rmtree(draft.parent)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
    try:
        with FileLock(staging / _LOCK):
            try:
                yield staging / _DRAFT
            finally:
                _replace_links(staging)
    finally:
        if not (staging / "old").exists():  # or else links may still lead here
            shutil.rmtree(staging, ignore_errors=True)


def _link(folder: Path, staging: Path, names: list[str]) -> bool:
    """Make each name a link through `current`, which changes nothing that a reader sees."""
    (staging / "old").mkdir()
    try:
        (staging / "current").symlink_to("old")
        (staging / "next").symlink_to(_DRAFT)
        for name in names:
            (staging / name).symlink_to(Path(staging.name, "current", name))
            if (folder / name).is_symlink():
                (staging / "old" / name).symlink_to((folder / name).resolve())
            elif (folder / name).exists():
                (staging / "old" / name).hardlink_to(folder / name)
    except OSError:
        return False
    staging.chmod(folder.stat().st_mode)  # other users read through it
    for name in names:
        (staging / name).replace(folder / name)
    return True


def _replace_links(staging: Path) -> None:
    """Put in each link's place the file that it leads to, so that the staging folder can go."""
    for name in (path.name for path in staging.glob(f"{_DRAFT}/*")):
        link, file = staging.with_name(name), staging / "current" / name
        if link.is_symlink() and staging.parent / link.readlink() == file:
            if os.path.lexists(file):
                file.replace(link)
            else:
                link.unlink()
    shutil.rmtree(staging / "old", ignore_errors=True)
