"""Bad input raises a ValueError that names its cause."""

from collections.abc import Collection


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
