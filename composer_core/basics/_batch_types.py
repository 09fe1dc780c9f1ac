"""The classes in a batch that the one traversal cannot count, cut or move by their fields."""

from __future__ import annotations

import abc
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from composer_core.basics.hooks import call_hook

PLAIN = frozenset({Tensor, tuple, list, dict, OrderedDict, np.ndarray, nn.Parameter, str, int, float, bool, type(None)})


class BatchType(abc.ABC):
    """How to count and cut the values of one class, wherever they are in a batch. The hook ``batch_type`` gives it."""

    @abc.abstractmethod
    def count(self, value: Any) -> int | None:
        """Return the samples in ``value``, or ``None`` to have it treated like any other container or tensor."""

    @abc.abstractmethod
    def select(self, value: Any, rows: list[int] | slice) -> Any:
        """Return a new value that holds these samples, in this order."""

    def map_tensors(self, function: Callable[[Tensor], Any], value: Any) -> Any:
        """Return a new value with ``function`` applied to its tensors, or ``NotImplemented`` for the usual way."""
        return NotImplemented


class _PackedSequences(BatchType):
    def count(self, value: rnn.PackedSequence) -> int:
        return int(value.batch_sizes[0])

    def select(self, value: rnn.PackedSequence, rows: list[int] | slice) -> rnn.PackedSequence:
        padded, lengths = rnn.pad_packed_sequence(value, batch_first=True)
        is_sorted = value.sorted_indices is None and isinstance(rows, slice)
        return rnn.pack_padded_sequence(padded[rows], lengths[rows], batch_first=True, enforce_sorted=is_sorted)

    def map_tensors(self, function: Callable[[Tensor], Any], value: Any) -> Any:
        data, *orders = (None if one is None else function(one) for one in (value.data, *value[2:]))
        return value._make((data, value.batch_sizes, *orders))  # torch needs the sizes on the host


@functools.lru_cache(maxsize=256)
def batch_types(kind: type) -> tuple[BatchType, ...]:
    """Return what installed packages know of a class. They are asked once."""
    own = (_PackedSequences(),) if issubclass(kind, rnn.PackedSequence) else ()
    return (*call_hook("batch_type", kind=kind), *own)


def rows_of_tensor(tensor: Tensor, rows: slice | Tensor) -> Tensor:
    """Return ``tensor[rows]``, also for the layouts that cannot be indexed."""
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc):
        return rows_of_tensor(tensor.to_sparse(), rows).to_sparse(layout=tensor.layout)
    if tensor.is_nested or tensor.is_sparse:
        chosen = torch.arange(tensor.size(0))[rows if isinstance(rows, slice) else rows.cpu()]
        if tensor.is_sparse:
            return tensor.index_select(0, chosen.to(tensor.device))
        parts = tensor.unbind()
        return torch.nested.as_nested_tensor([parts[row] for row in chosen.tolist()], layout=tensor.layout)
    return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device)]
