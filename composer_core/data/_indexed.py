"""Feeds that load by index, and so can seek and be sharded: a DataLoader over a map-style dataset, a BatchLoader."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch.utils import data

from composer_core import dist
from composer_core.data_spec import DataSpec
from composer_core.loader import BatchLoader
from composer_core.reproducibility import derive_seed, seed_context
from composer_core.trainer._feed import Feed, Fetched, ListFeed, StreamFeed, length_of, set_epoch
from composer_core.trainer._order import SamplerOrder, is_sharded, share_of
from composer_core.trainer._workers import iterate, outlive, worker_options


def open_feed(spec: DataSpec, seed: int, subset_num_batches: int | None, *, training: bool) -> Feed:
    """Return the feed that suits a dataloader."""
    if subset_num_batches is not None and (not isinstance(subset_num_batches, int) or subset_num_batches < -1):
        raise ValueError(f"A subset is a number of batches, or -1 for all of them, not {subset_num_batches!r}.")
    loader, limit = spec.dataloader, None if subset_num_batches == -1 else subset_num_batches
    if isinstance(loader, BatchLoader):
        return BatchLoaderFeed(loader, seed, limit, spec.sharded)
    is_ordinary = isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__
    if is_ordinary and not isinstance(loader.dataset, data.IterableDataset):  # type: ignore[attr-defined]
        return DataLoaderFeed(loader, seed, limit, spec.sharded, training)  # type: ignore[arg-type]
    return (ListFeed if isinstance(loader, (list, tuple)) else StreamFeed)(loader, seed, limit)


class _Job(NamedTuple):
    """One rank's part of a batch, with its place in the run: all that its randomness depends on."""

    items: list[Any]
    place: tuple[int, ...]
    is_filler: bool


class _IndexedFeed(Feed):
    """Cuts an epoch's order into global batches of ``per_batch`` items a rank, and loads this rank's part of each."""

    def __init__(
        self,
        loader: Any,
        seed: int,
        limit: int | None,
        *,
        items: int | None,
        per_batch: int,
        drop_last: bool,
        sharded: bool,
    ) -> None:
        super().__init__(loader, seed, limit)
        self._rank, self._ranks = (0, 1) if sharded else (dist.get_global_rank(), dist.get_world_size())
        self._orders = dist.get_world_size() // self._ranks  # how many separate orders the job reads
        self._own_order = dist.get_global_rank() if sharded else 0
        self._items, self._group, self._drop_last = items, per_batch * self._ranks, drop_last
        self.global_batch_size = self._group * self._orders
        self._position = (0, 0, 0)  # the epoch, its batches handed out, and their items over all ranks

    def _length(self) -> int | None:
        if self._items is None:
            return None
        return self._items // self._group if self._drop_last else math.ceil(self._items / self._group)

    def _count_samples(self) -> None:
        if self._items is not None and self.length is not None:
            self.num_samples = min(self._items, self.length * self._group) * self._orders

    def _batches(self, epoch: int, skip: int) -> Iterator[Fetched]:
        stride = self._group * self._orders
        # Items, not batches, mark the place, so that it survives a change of the batch size.
        done = self._position[2] if self._position[:2] == (epoch, skip) else skip * stride
        stop = None if self.limit is None else done // self._orders + max(self.limit - skip, 0) * self._group
        stretches = self._stretches(epoch, done // self._orders, stop)
        loads = (self._load(self._jobs(epoch, offset, order)) for offset, order in stretches)
        for count, fetched in enumerate(itertools.chain.from_iterable(loads), start=1):
            self._position = (epoch, skip + count, done + count * stride)
            yield fetched

    def _stretches(self, epoch: int, offset: int, stop: int | None) -> Iterator[tuple[int, Iterator[Any]]]:
        """Yield the epoch's order in the stretches that a method chooses, each only once the last is consumed."""
        while self.choose_samples is not None and self.dataset_size is not None:
            end = min(self.dataset_size, (self.length or 0) * self._group)
            if offset >= end:
                return
            if (chosen := self.choose_samples(offset, self._group)) is None:
                break
            if not len(chosen):
                raise ValueError("choose_samples returned no samples. Return None to follow the loader's own order.")
            yield offset, iter(chosen[: end - offset])
            offset += len(chosen)
        yield offset, itertools.islice(self._order(epoch, stop), offset, stop)

    def _jobs(self, epoch: int, offset: int, order: Iterator[Any]) -> Iterator[_Job]:
        size, drop_last, rank, ranks, own_order = self._group, self._drop_last, self._rank, self._ranks, self._own_order
        del self  # workers hold this generator, and must not keep the feed alive
        while group := list(itertools.islice(order, size)):
            if drop_last and len(group) < size:
                return
            start, end = share_of(group, rank, ranks)
            items = group[start:end] or group[: size // ranks]
            yield _Job(items, (epoch, offset + start, own_order), is_filler=start == end)
            offset += len(group)

    @abc.abstractmethod
    def _order(self, epoch: int, stop: int | None) -> Iterator[Any]: ...

    @abc.abstractmethod
    def _load(self, jobs: Iterator[_Job]) -> Iterator[Fetched]: ...

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state.get("position", self._position)


class BatchLoaderFeed(_IndexedFeed):
    """A :class:`BatchLoader`."""

    def __init__(self, loader: BatchLoader, seed: int, limit: int | None, sharded: bool) -> None:
        super().__init__(
            loader,
            seed,
            limit,
            items=loader.num_samples,
            per_batch=loader.batch_size,
            drop_last=loader.drop_last,
            sharded=sharded,
        )
        self._count_samples()
        self.dataset_size = loader.num_samples if self._orders == 1 else None

    def _order(self, epoch: int, stop: int | None) -> Iterator[int]:
        order = self.loader.order(torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch)))
        return itertools.chain.from_iterable(chunk.tolist() for chunk in order.split(1 << 16))

    def _load(self, jobs: Iterator[_Job]) -> Iterator[Fetched]:
        generator = torch.Generator()
        for job in jobs:
            generator.manual_seed(derive_seed(self.seed, "batch", *job.place))
            yield Fetched(self.loader.load(torch.tensor(job.items), job.place[0], generator), job.is_filler, job.items)


class DataLoaderFeed(_IndexedFeed):
    """An ordinary DataLoader, whose sampler, dataset, collation and workers are used while it is left untouched."""

    def __init__(
        self, loader: data.DataLoader[Any], seed: int, limit: int | None, sharded: bool, training: bool
    ) -> None:
        batcher: Any = loader.batch_sampler
        is_plain = type(batcher) is data.BatchSampler
        sampler = batcher.sampler if is_plain else loader.sampler if batcher is None else batcher
        if not training and is_plain and type(sampler) is data.DistributedSampler and not sampler.drop_last:
            sampler = range(len(sampler.dataset))  # type: ignore[arg-type]  # its padding would count samples twice
        super().__init__(
            loader,
            seed,
            limit,
            items=length_of(sampler),
            per_batch=batcher.batch_size if is_plain else 1,
            drop_last=is_plain and batcher.drop_last,
            sharded=sharded or is_sharded(sampler),
        )
        if is_plain:
            self._count_samples()
        visits_all = type(sampler) in (data.RandomSampler, data.SequentialSampler) and self._orders == 1
        if is_plain and visits_all and self._items == len(cast(Any, sampler).data_source):
            self.dataset_size = self._items
        self._sampler_order = SamplerOrder(sampler, seed)
        self.can_be_read_twice = not self._sampler_order.may_hide_state
        kind = "indices" if is_plain else "index" if batcher is None else "batch"
        self._fetcher = _Fetcher(loader.dataset, loader.collate_fn, kind, seed)
        self._queue = _Queue()
        self._workers = None
        if loader.num_workers or (loader.pin_memory and torch.accelerator.is_available()):
            self._workers = data.DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._queue,
                collate_fn=_unchanged,
                generator=torch.Generator().manual_seed(seed),  # or it would draw from the model's global stream
                **worker_options(loader),
            )
            outlive(self, self._workers)

    def _order(self, epoch: int, stop: int | None) -> Iterator[Any]:
        return self._sampler_order(epoch, stop)

    def follow(self, earlier: Feed) -> None:
        if isinstance(earlier, DataLoaderFeed) and earlier._sampler_order.sampler is self._sampler_order.sampler:
            self._sampler_order.follow(earlier._sampler_order)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "sampler": self._sampler_order.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._sampler_order.resume(state.get("sampler", ()))

    def _batches(self, epoch: int, skip: int) -> Iterator[Fetched]:
        set_epoch(epoch, self.loader.dataset)
        return super()._batches(epoch, skip)

    def _load(self, jobs: Iterator[_Job]) -> Iterator[Fetched]:
        if self._workers is None:
            return map(self._fetcher.__getitem__, jobs)
        self._queue.jobs = jobs
        return iterate(self._workers)


class _Queue:
    """A sampler whose jobs can be exchanged, so that persistent workers outlive an epoch."""

    jobs: Iterator[_Job]

    def __iter__(self) -> Iterator[_Job]:
        return self.jobs


def _unchanged(fetched: Any) -> Any:
    return fetched


class _Fetcher(data.Dataset[Fetched]):
    """Loads and collates a job under the seed of its place, in whichever process it runs.

    It stands in for the user's dataset in ``get_worker_info()``, so it passes attributes through.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], kind: str, seed: int) -> None:
        is_just_tensors = type(dataset) is data.TensorDataset and collate is data.default_collate and kind == "indices"
        vars(self)["_parts"] = (dataset, collate, kind, seed, is_just_tensors)

    def __getitem__(self, job: _Job) -> Fetched:
        dataset, _, _, seed, is_just_tensors = self._parts
        if is_just_tensors:  # no code of the user's runs, so nothing needs seeding
            rows = torch.tensor(job.items)
            return Fetched([tensor[rows].contiguous() for tensor in dataset.tensors], job.is_filler, job.items)
        epoch = job.place[0]
        if data.get_worker_info() is not None and vars(self).get("_epoch") != epoch:
            vars(self)["_epoch"] = epoch
            set_epoch(epoch, dataset)  # a persistent worker's copy never saw the call in the main process
        with seed_context(derive_seed(seed, "batch", *job.place)):
            return Fetched(self._collated(job.items), job.is_filler, job.items)

    def _collated(self, items: list[Any]) -> Any:
        dataset, collate, kind, *_ = self._parts
        if kind == "index":
            return collate(dataset[items[0]])
        indices, many = items if kind == "indices" else items[0], getattr(dataset, "__getitems__", None)
        return collate(many(indices) if many else [dataset[index] for index in indices])

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parts":
            raise AttributeError(name)
        return getattr(self._parts[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)
