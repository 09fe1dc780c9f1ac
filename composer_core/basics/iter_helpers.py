"""Helpers for arguments that take one thing or several."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def ensure_tuple(value: Any) -> tuple[Any, ...]:
    """Return ``None`` as ``()``, a list or tuple as a tuple, a dict's values, and anything else as a tuple of one."""
    if value is None:
        return ()
    if isinstance(value, dict):
        return tuple(value.values())
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def map_collection(collection: Any, map_fn: Callable[[Any], Any]) -> Any:
    """Apply ``map_fn`` to each item of a list, tuple or mapping, or else to ``collection`` itself."""
    if isinstance(collection, Mapping):
        return {key: map_fn(value) for key, value in collection.items()}
    if isinstance(collection, (list, tuple)):
        return type(collection)(map_fn(item) for item in collection)
    return map_fn(collection)


def by_class_name(objects: Iterable[Any]) -> dict[str, Any]:
    """Key objects by their class's name, numbering repeats: ``SGD``, ``SGD-2``."""
    named: dict[str, Any] = {}
    for item in objects:
        name, count = type(item).__name__, 1
        while name in named:
            count += 1
            name = f"{type(item).__name__}-{count}"
        named[name] = item
    return named
