"""The one traversal of batches: count, split, move, and read or replace a field.

A batch is any nesting of tensors, tuples, named tuples, lists, mappings and dataclasses. Every function keeps those
types and leaves the batch that it was given unchanged.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Key = int | str | slice | Callable[..., Any] | tuple[Callable[..., Any], Callable[..., Any]]
_ARRAYS = (Tensor, np.ndarray)
_CURE = "Give DataSpec(dataloader, get_num_samples_in_batch=..., split_batch=...) to say how to count and split it."


class Rows(list[Any]):
    """A list with one item per sample, such as ragged boxes. Use it where a list could be taken for fields."""


def _fields(node: Any) -> dict[Any, Any] | None:
    """Return a container's children by key, or ``None`` for a leaf."""
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _rebuild(node: Any, fields: dict[Any, Any]) -> Any:
    """Return a container of ``node``'s type that holds ``fields``."""
    if isinstance(node, (tuple, list)):
        return getattr(node, "_make", type(node))(fields.values())
    if not isinstance(node, (dict, UserDict)) and isinstance(node, Mapping):
        return type(node)(fields)  # type: ignore[call-arg]
    clone = copy.copy(node)
    for key, value in fields.items():
        if isinstance(clone, (dict, UserDict)):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # works on frozen dataclasses too
    return clone


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    """Return ``batch`` with ``function`` applied to each of its tensors."""
    if isinstance(batch, Tensor):
        return function(batch)
    if type(batch) in (tuple, list):
        return type(batch)([map_tensors(function, item) for item in batch])
    fields = _fields(batch)
    if fields is None:
        return batch
    return _rebuild(batch, {key: map_tensors(function, value) for key, value in fields.items()})


def copy_containers(batch: Any) -> Any:
    """Return ``batch`` with the same tensors in new containers, for code that may set or pop its fields."""
    return map_tensors(lambda tensor: tensor, batch)


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """Yield each tensor of ``batch``."""
    if isinstance(batch, Tensor):
        yield batch
    else:
        for value in (_fields(batch) or {}).values():
            yield from tensors_in(value)


def _is_array(node: Any) -> bool:
    return isinstance(node, _ARRAYS) and node.ndim > 0


def _is_sequence(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(node, "_make") and len(node) > 0


def _surely_rows(node: Any) -> bool:
    """Whether a sequence can only be one item per sample: it is marked so, or holds scalars or records."""
    if isinstance(node, Rows):
        return True
    return _is_sequence(node) and (
        all(not _is_array(item) and _fields(item) is None for item in node)
        or all(isinstance(item, Mapping) for item in node)
    )


def _row_fields(
    node: Any, size: int | None, beside_arrays: bool = True, path: tuple[Any, ...] = ()
) -> dict[tuple[Any, ...], int]:
    """Return the length of each field that has one row per sample, by its path.

    A nested list of tensors may be fields (several views of each sample) or rows (ragged targets). It is passed over
    while ``size`` is unknown, and afterwards taken for rows if it does not fit as fields or no array gave the size.
    """
    fields = None if _is_array(node) else _fields(node)
    is_pair_of_records = not path and type(node) is not Rows and next(tensors_in(node), None) is not None
    if _is_array(node) or (_surely_rows(node) and not is_pair_of_records):
        return {path: len(node)}
    if fields is None or (path and size is None and _is_sequence(node)):
        return {}
    found = {
        at: n
        for key, value in fields.items()
        for at, n in _row_fields(value, size, beside_arrays, (*path, key)).items()
    }
    may_be_rows = path and _is_sequence(node) and len(node) == size
    if may_be_rows and (set(found.values()) != {size} or not beside_arrays):
        return {path: len(node)}
    return found


def _layout(batch: Any) -> tuple[int, set[tuple[Any, ...]]]:
    """Return the number of samples, and the paths of the fields that have a row for each."""
    found = _row_fields(batch, size=None)
    if found:
        found = _row_fields(batch, next(iter(found.values())), any(_is_array(_at(batch, path)) for path in found))
    else:
        found = _row_fields(batch, size=-1)
        if len(set(found.values())) > 1:  # only ragged lists: their common length is the size
            found = _row_fields(batch, len(_at(batch, next(iter(found))[:-1])), beside_arrays=False)
    if not found:
        raise ValueError(f"Cannot count the samples in a {type(batch).__name__} that holds no tensor. {_CURE}")
    if len(set(found.values())) > 1:
        sizes = ", ".join(f"batch{''.join(f'[{key!r}]' for key in path)} has {n}" for path, n in found.items())
        raise ValueError(f"The batch's fields disagree on the number of samples: {sizes}. {_CURE}")
    return next(iter(found.values())), set(found)


def _at(node: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        node = (_fields(node) or {})[key]
    return node


def count_samples(batch: Any) -> int:
    """Return the number of samples in ``batch``. Fields that disagree on it are an error."""
    if type(batch) in (tuple, list) and len(batch) == 2:  # the usual pair, on every step
        first, second = batch
        if type(first) is Tensor is type(second) and first.ndim and second.ndim and first.shape[0] == second.shape[0]:
            return first.shape[0]
    return _layout(batch)[0]


def _take(node: Any, rows: slice | Tensor, paths: set[tuple[Any, ...]], path: tuple[Any, ...] = ()) -> Any:
    if path in paths:
        if isinstance(rows, slice):
            return Rows(node[rows]) if isinstance(node, Rows) else node[rows]
        if isinstance(node, _ARRAYS):
            return node[rows.to(node.device)] if isinstance(node, Tensor) else node[rows.tolist()]
        return type(node)(node[row] for row in rows.tolist())
    fields = _fields(node)
    if fields is None:
        return node
    return _rebuild(node, {key: _take(value, rows, paths, (*path, key)) for key, value in fields.items()})


def select_rows(batch: Any, rows: slice | Tensor) -> Any:
    """Return the samples of ``batch`` at a slice or a tensor of indices. Fields without rows are shared."""
    return _take(batch, rows if isinstance(rows, slice) else torch.as_tensor(rows), _layout(batch)[1])


def split_batch(batch: Any, microbatch_size: int) -> list[Any]:
    """Return ``batch`` in pieces of ``microbatch_size`` samples, of which the last may be smaller."""
    size, paths = _layout(batch)
    if size <= microbatch_size:
        return [batch]
    return [_take(batch, slice(start, start + microbatch_size), paths) for start in range(0, size, microbatch_size)]


def _own_key(batch: Any, fields: dict[Any, Any], key: Any) -> Any:
    """Return the key of ``fields`` that ``key`` means: a name, or a position in any kind of container."""
    names = getattr(batch, "_fields", ())
    if key in names:
        return names.index(key)
    if key in fields:
        return key
    if isinstance(key, int) and -len(fields) <= key < len(fields):
        return list(fields)[key]
    has = f"it has {list(names or fields)}" if fields else "it has no fields"
    raise KeyError(f"The batch, a {type(batch).__name__}, has no field {key!r}; {has}. Set input_key or target_key.")


def get_field(batch: Any, key: Key) -> Any:
    """Return a field of ``batch`` by position, name, slice, getter, or (getter, setter) pair."""
    if isinstance(key, tuple):
        return key[0](batch)
    if callable(key):
        return key(batch)
    if isinstance(key, slice):
        return batch[key]
    fields = _fields(batch)
    if fields is None and isinstance(key, str) and hasattr(batch, key):
        return getattr(batch, key)
    return (fields or {})[_own_key(batch, fields or {}, key)]


def replace_field(batch: Any, key: Key, value: Any) -> Any:
    """Return a copy of ``batch`` with one field replaced. A setter is called on a copy as ``setter(batch, value)``."""
    if isinstance(key, tuple) or callable(key):
        clone = copy_containers(batch)
        clone = copy.copy(batch) if clone is batch else clone
        result = (key[1] if isinstance(key, tuple) else key)(clone, value)
        return clone if result is None else result
    fields = _fields(batch)
    if fields is None and isinstance(key, str) and hasattr(batch, key):
        return _rebuild(batch, {key: value})
    fields = fields or {}
    if isinstance(key, slice):
        return _rebuild(batch, {**fields, **dict(zip(list(fields)[key], value, strict=True))})
    return _rebuild(batch, {**fields, _own_key(batch, fields, key): value})
