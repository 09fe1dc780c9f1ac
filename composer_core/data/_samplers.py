"""What is known about samplers: whether they shard, and their items without a Python object for each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

_BLOCK = 1024
_SIGNS_OF_A_SHARE = ("num_replicas", "rank", "process_index")


def nested(sampler: Any) -> Iterator[Any]:
    """Yield a loader or a sampler, and all the samplers inside it."""
    if sampler is not None:
        yield sampler
        for name in ("sampler", "batch_sampler"):
            yield from nested(getattr(sampler, name, None))


def is_sharded(sampler: Any) -> bool:
    """Whether a sampler, or one inside it, already picks one rank's share."""
    return any(hasattr(one, name) for one in nested(sampler) for name in _SIGNS_OF_A_SHARE)


class Items:
    """A sampler's items, read to their end. Indices and lists of indices are kept in arrays."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._blocks: list[tuple[Any, Any]] = []
        self._length = 0
        for first in items:
            width = len(first) if type(first) in (list, tuple) else 1
            block = [first, *itertools.islice(items, _BLOCK // max(width, 1))]
            self._blocks.append(_packed(block))
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(unpack(block) for unpack, block in self._blocks)


def _packed(block: list[Any]) -> tuple[Any, Any]:
    """Return a function and its argument, which give back ``block`` with each item's own type."""
    kind, *others = set(map(type, block)) or {object}
    if not others and kind in (list, tuple):
        parts = _packed(list(itertools.chain.from_iterable(block))), _packed(list(map(len, block)))
        return functools.partial(_cut, kind), parts
    if not others and kind is Tensor and {(one.shape, one.dtype) for one in block} == {((), block[0].dtype)}:
        return iter, torch.stack(block)
    if not others and issubclass(kind, np.integer):
        return iter, np.array(block)
    if not others and kind is int and (array := np.array(block)).dtype.kind == "i":
        return np.ndarray.tolist, array.astype(np.min_scalar_type(array.max())) if array.min() >= 0 else array
    return iter, block


def _cut(kind: Any, parts: tuple[tuple[Any, Any], ...]) -> Iterator[Any]:
    items, lengths = (iter(unpack(block)) for unpack, block in parts)
    return (kind(itertools.islice(items, length)) for length in lengths)


def items_of(sampler: Any) -> Iterable[Any]:
    """Return what ``sampler`` yields. Torch's own would first make a list of the epoch, at 40 bytes an index."""
    kind = next((one for one in type(sampler).__mro__ if "__iter__" in vars(one)), None)
    if kind is data.BatchSampler:
        return data.BatchSampler(items_of(sampler.sampler), sampler.batch_size, sampler.drop_last)
    if kind is data.RandomSampler and not sampler.replacement:
        return _numbers(_permutations(sampler))
    if kind is data.SubsetRandomSampler:
        return map(sampler.indices.__getitem__, _numbers([_permutation(len(sampler.indices), sampler.generator)]))
    if kind is data.WeightedRandomSampler:
        return _numbers(_weighted(sampler))
    if kind is data.DistributedSampler:
        return _numbers(_one_share(sampler))
    return sampler  # type: ignore[no-any-return]


def _numbers(tensors: Iterable[Tensor]) -> Iterator[int]:
    blocks = (tensor[at : at + _BLOCK].tolist() for tensor in tensors for at in range(0, len(tensor), _BLOCK))
    return itertools.chain.from_iterable(blocks)


def _index_type(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 else torch.int64


def _permutation(count: int, generator: torch.Generator | None) -> Tensor:
    return torch.randperm(count, generator=generator, dtype=_index_type(count))


def _permutations(sampler: Any) -> Iterator[Tensor]:
    count, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    for done in range(0, sampler.num_samples, count):
        yield _permutation(count, generator)[: sampler.num_samples - done]


def _weighted(sampler: Any) -> list[Tensor]:
    total, weights = sampler.num_samples, sampler.weights
    if not sampler.replacement and _BLOCK < total <= weights.count_nonzero() and weights.min() >= 0:
        keys = torch.empty_like(weights).exponential_(generator=sampler.generator)  # as torch.multinomial draws
        return [_largest_first(torch.div(weights, keys, out=keys), total)]
    parts = 8 if sampler.replacement and total >= 16 else 1  # parts of two or more give the same draws
    sizes = (len(range(part, total, parts)) for part in range(parts))
    draws = (torch.multinomial(weights, size, sampler.replacement, generator=sampler.generator) for size in sizes)
    return [draw.to(_index_type(len(weights))) for draw in draws]


def _largest_first(keys: Tensor, count: int) -> Tensor:
    """Return ``keys.topk(count).indices`` band by band, using the keys up. All at once takes 32 bytes a key."""
    sample = keys[:: max(len(keys) // _BLOCK, 1)].sort(descending=True).values
    order, done = torch.empty(count, dtype=_index_type(len(keys))), 0
    in_band = torch.empty_like(keys, dtype=torch.bool)
    for low in [*sample[16::16].tolist(), 0.0]:
        rows = torch.gt(keys, low, out=in_band).nonzero()[:, 0]
        rows = rows[keys[rows].argsort(descending=True)[: count - done]]
        order[done : done + len(rows)], keys[rows] = rows, 0
        if (done := done + len(rows)) == count:
            break
    return order


def _one_share(sampler: Any) -> Iterator[Tensor]:
    count, step = len(sampler.dataset), sampler.num_replicas
    generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    order = _permutation(count, generator) if sampler.shuffle else None
    for start in range(sampler.rank, sampler.total_size, step * _BLOCK):
        places = torch.arange(start, min(start + step * _BLOCK, sampler.total_size), step) % count  # padding wraps
        yield places if order is None else order[places]
