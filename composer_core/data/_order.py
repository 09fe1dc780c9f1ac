"""Which samples make up each batch of an epoch, on each rank."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from composer_core.basics.reproducibility import derive_seed, seed_context
from composer_core.data._feed import length_of, set_epoch
from composer_core.data._samplers import Items, items_of

_STATELESS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler),
    *(data.DistributedSampler, range),
)
_CHUNK = 4096


class SamplerOrder:
    """What a sampler or batch sampler yields in each epoch, as a function of the seed and of its earlier epochs.

    A custom one may keep a generator or shuffle a list in place. So ``history`` has each epoch that it was asked for,
    with the number of items, and a resumed run asks for those again.
    """

    def __init__(self, sampler: Iterable[Any], seed: int) -> None:
        self.sampler, self._seed = sampler, seed
        self._is_custom = type(sampler) not in _STATELESS
        self.may_hide_state = self._is_custom and not hasattr(sampler, "set_epoch")
        self.history: list[list[int]] = []
        self._missed: list[list[int]] = []
        self._drawn: tuple[int, Items] | None = None

    def resume(self, history: Sequence[Sequence[int]]) -> None:
        """Take up a checkpoint's history."""
        self.history = self._missed = [list(draw) for draw in history]

    def follow(self, earlier: SamplerOrder) -> None:
        """Go on from another order of the same sampler. An epoch that it began keeps its order."""
        self.history, self._missed = earlier.history, earlier._missed
        is_whole = earlier._drawn is not None and len(earlier._drawn[1]) == length_of(self.sampler)
        self._drawn = earlier._drawn if is_whole else None

    def __call__(self, epoch: int, limit: int | None) -> Iterator[Any]:
        """Return up to ``limit`` items of ``epoch``."""
        if self._drawn is not None and self._drawn[0] == epoch:
            return iter(self._drawn[1])
        if self.history and self.history[-1][0] == epoch:  # it is drawn again, from its start
            self.history.pop()
        for missed, items in self._missed if self._is_custom else ():
            for _ in self._draw([missed, 0], items):  # indices only: no sample is loaded
                pass
        self._missed, draw = [], [epoch, 0]
        if self._is_custom:
            self.history.append(draw)
        return self._draw(draw, limit)

    def _draw(self, draw: list[int], limit: int | None) -> Iterator[Any]:
        """Draw in chunks, because a sampler may be endless, and may use the global generators at any item."""
        epoch, length = draw[0], length_of(self.sampler)
        size = length + 1 if length is not None and length < 10**8 else _CHUNK
        items = self._drawn = None
        for number in itertools.count():
            with seed_context(derive_seed(self._seed, "order", epoch, number)):
                items = items or itertools.islice(items_of(_prepared(self.sampler, self._seed, epoch)), limit)
                chunk = Items(itertools.islice(items, size))
            draw[1] = (number + 1) * size if limit is None else min((number + 1) * size, limit)
            if number == 0 and len(chunk) < size:
                self._drawn, items = (epoch, chunk), None
            yield from chunk
            if len(chunk) < size:
                return


def _prepared(sampler: Any, seed: int, epoch: int) -> Any:
    """Return the sampler set to ``epoch``, with a generator of our own in place of any that it has."""
    set_epoch(epoch, sampler)
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(derive_seed(seed, "sampler", epoch))
    inner = getattr(sampler, "sampler", None)
    if isinstance(inner, data.Sampler) and (prepared := _prepared(inner, seed, epoch)) is not inner:
        sampler = copy.copy(sampler)
        sampler.sampler = prepared
    return sampler


def share_of(group: Sequence[Any], rank: int, ranks: int) -> tuple[int, int]:
    """Return where one rank's run of a global batch starts and stops. The first ranks take what does not divide."""
    size, extra = divmod(len(group), ranks)
    start = rank * size + min(rank, extra)
    return start, start + size + (rank < extra)
