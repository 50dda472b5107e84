"""Bad input raises a ValueError that names its cause."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


def require(condition: object, message: str) -> None:
    """Raise unless the condition holds."""
    if not condition:
        raise ValueError(message)


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise unless the value is among the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_count(name: str, value: object) -> None:
    """Raise unless the value is a positive int."""
    require(type(value) is int and value >= 1, f"{name} must be a positive integer; got {value!r}")


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Start the message of a ValueError from this block with `what`, such as a file or a tensor's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
