"""Feeds: a user's dataloader, made to start at any batch of any epoch and always give the same batches there."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from composer_core.basics._messages import warn
from composer_core.basics.reproducibility import derive_seed, seed_context
from composer_core.basics.serializable import Serializable
from composer_core.data._workers import iterate, worker_options

_END = object()


class Fetched(NamedTuple):
    """A batch. A filler is one that a rank runs, without counting it, only to keep in step with the others.

    If the feed defers loading, ``batch`` is a function that loads it.
    """

    batch: Any
    is_filler: bool = False
    indices: Sequence[Any] | None = None


class Share(NamedTuple):
    """Which of how many shares of the data a process reads."""

    rank: int
    size: int


class Feed(Serializable, abc.ABC):
    """The batches of one dataloader, of which an epoch takes at most ``limit``."""

    can_be_read_twice = True  # without changing what a second feed of the same loader gives
    num_samples: int | None = None
    global_batch_size: int | None = None
    dataset_size: int | None = None
    gives_sample_indices = False

    def __init__(self, loader: Any, seed: int, limit: int | None, share: Share) -> None:
        self.loader, self.seed, self.limit, self.share = loader, seed, limit, share

    @property
    def length(self) -> int | None:
        """The expected number of batches in an epoch. It is a hint: an epoch ends when the data does."""
        return min((n for n in (self._length(), self.limit) if n is not None), default=None)

    def _length(self) -> int | None:
        return length_of(self.loader)

    def is_spent(self, epoch: int, batches: int) -> bool:
        """Whether ``epoch`` is expected to have no more than the ``batches`` that were drawn."""
        return batches == self.length

    def follow(self, earlier: Feed) -> None:
        """Take over from the feed of an earlier fit whatever the two have in common."""

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Fetched]:
        """Return the batches of ``epoch`` after the first ``skip``."""
        return itertools.islice(self._batches(epoch, skip), None if self.limit is None else max(self.limit - skip, 0))

    @abc.abstractmethod
    def _batches(self, epoch: int, skip: int) -> Iterator[Fetched]: ...


def length_of(collection: Any) -> int | None:
    """Return ``len(collection)``, or ``None`` if it has none."""
    try:
        return len(collection)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(epoch: int, *owners: Any) -> None:
    """Tell the samplers, datasets and loaders that want to know."""
    for owner in owners:
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)


class ListFeed(Feed):
    """Batches that already exist."""

    loader: Sequence[Any]

    def _batches(self, epoch: int, skip: int) -> Iterator[Fetched]:
        return map(Fetched, itertools.islice(self.loader, skip, None))


class StreamFeed(Feed):
    """Any iterable. It resumes through its own ``state_dict``, or else by being replayed."""

    can_be_read_twice = False

    def __init__(self, loader: Any, seed: int, limit: int | None, share: Share) -> None:
        super().__init__(loader, seed, limit, share)
        self._dataset = getattr(loader, "dataset", None)
        keepers = [loader] if getattr(loader, "num_workers", 0) else [loader, self._dataset]  # workers hold copies
        self._keeper = next((keeper for keeper in keepers if hasattr(keeper, "load_state_dict")), None)
        self._iterator: Iterator[Any] | None = None
        self._position = (0, 0)  # the epoch, and the batches drawn in it
        self._drawn = 0
        self._saved: dict[str, Any] = {}

    def _batches(self, epoch: int, skip: int) -> Iterator[Fetched]:
        saved, self._saved = self._saved, {}
        restored = self._keeper is not None and saved.get("stream") is not None
        if self._iterator is None or self._position != (epoch, skip):
            set_epoch(epoch, self.loader, self._dataset, getattr(self.loader, "sampler", None))
            if restored:
                self._keeper.load_state_dict(saved["stream"])  # type: ignore[union-attr]
            self._open(epoch, skip, 0 if restored else self._to_replay(skip, saved), saved.get("drawn"))
        while (batch := self._draw()) is not _END:
            yield Fetched(batch)
        if restored and self._position == (epoch, 0):  # it was saved at the end of the epoch before
            self._iterator = None
            yield from self._batches(epoch, skip)

    def _to_replay(self, skip: int, saved: dict[str, Any]) -> int:
        # An iterator is never rewound, so a new one has all of the earlier epochs still ahead of it.
        return int(saved.get("drawn", 0)) if isinstance(self.loader, Iterator) else skip

    def _open(self, epoch: int, skip: int, replay: int, drawn: int | None) -> None:
        self._drawn = self._drawn if drawn is None else drawn - replay
        self._position = (epoch, skip - replay)
        seed = derive_seed(self.seed, "stream", epoch, self.share.rank)
        with seed_context(seed):
            self._iterator = iterate(_with_fresh_workers(self.loader, seed))
        if replay:
            warn(
                f"The dataloader cannot seek, so {replay} batches are loaded again and dropped to resume. To avoid "
                "that, give it state_dict() and load_state_dict(), or use a map-style dataset."
            )
        for _ in range(replay):
            self._draw()

    def _draw(self) -> Any:
        assert self._iterator is not None
        place = (self._drawn,) if isinstance(self.loader, Iterator) else self._position
        with self._seeded(derive_seed(self.seed, "batch", *place, self.share.rank)):
            batch = next(self._iterator, _END)
        if batch is not _END:
            self._position, self._drawn = (self._position[0], self._position[1] + 1), self._drawn + 1
        return batch

    def _seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        runs_elsewhere = type(self.loader) is DataLoader and self.loader.num_workers > 0
        return contextlib.nullcontext() if runs_elsewhere else seed_context(seed)

    def state_dict(self) -> dict[str, Any]:
        return self._saved or {
            "drawn": self._drawn,
            "stream": None if self._keeper is None else self._keeper.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state


def _with_fresh_workers(loader: Any, seed: int) -> Any:
    """Return the loader with workers whose seeds follow from ``seed``; persistent ones would keep their first."""
    if type(loader) is not DataLoader or not isinstance(loader.dataset, IterableDataset):
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
        generator=torch.Generator().manual_seed(seed),
        **{**worker_options(loader), "persistent_workers": False},
    )
