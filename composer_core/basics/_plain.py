"""Plain data, which ``torch.load(weights_only=True)`` reads, and paths into it."""

from __future__ import annotations

import enum
import fnmatch
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from composer_core.basics._messages import warn
from composer_core.basics.time import Time

KeyFilter = Sequence[str] | Callable[[dict[str, Any]], None] | None
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, read or applied."""


def to_plain(value: Any, path: str) -> Any:
    """Return a copy of ``value``'s containers, with NumPy's numbers as Python's. Any other object is refused."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad and not torch.nn.parameter.is_lazy(value) else value
    if isinstance(value, np.generic):
        return to_plain(value.item(), path)
    if type(value) in (list, tuple, set):
        return type(value)(to_plain(item, f"{path}/{index}") for index, item in enumerate(value))
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({to_plain(key, path): to_plain(item, f"{path}/{key}") for key, item in value.items()})
    raise CheckpointError(
        f"Cannot save {path}, which is a {type(value).__module__}.{type(value).__qualname__}. A state_dict() may hold "
        "only tensors, numbers, strings, None, and lists, tuples, sets and dicts of those."
    )


def map_with_paths(
    function: Callable[[torch.Tensor, tuple[Any, ...]], Any], node: Any, path: tuple[Any, ...] = ()
) -> Any:
    """Return plain data with ``function`` applied to each tensor and its path."""
    if isinstance(node, torch.Tensor):
        return function(node, path)
    if isinstance(node, dict):
        return type(node)({key: map_with_paths(function, value, (*path, key)) for key, value in node.items()})
    if type(node) in (list, tuple):
        return type(node)(map_with_paths(function, item, (*path, index)) for index, item in enumerate(node))
    return node


def describe(setting: Any) -> Any:
    """Return a setting as plain data that is the same in every process. An object is ``<its name>``."""
    if isinstance(setting, enum.Enum):
        return describe(setting.value)
    if isinstance(setting, Time):
        return str(setting)
    if isinstance(setting, (np.generic, np.ndarray, torch.Tensor)):
        return setting.tolist()
    if type(setting) in (list, tuple):
        return type(setting)(describe(item) for item in setting)
    if isinstance(setting, dict):
        return {describe(key): describe(item) for key, item in setting.items()}
    if type(setting) in _ATOMS:
        return setting
    return f"<{getattr(setting, '__qualname__', type(setting).__qualname__)}>"


def drop_keys(contents: dict[str, Any], keys: KeyFilter) -> None:
    """Remove what matches patterns such as ``state/model/fc.*``, or let a function do it."""
    if callable(keys):
        keys(contents)
        return
    for pattern in [keys] if isinstance(keys, str) else keys or ():
        if not _drop(contents, pattern.strip("/").split("/")):
            warn(f"Nothing in the checkpoint matches {pattern!r}. A key looks like 'state/model/module.fc.*'.")


def _drop(node: Any, path: list[str]) -> bool:
    if not isinstance(node, dict):
        return False
    matches = [key for key in node if fnmatch.fnmatchcase(str(key), path[0])]
    if len(path) > 1:
        return any([_drop(node[key], path[1:]) for key in matches])  # noqa: C419 (drop under every match)
    for key in matches:
        del node[key]
    return bool(matches)
