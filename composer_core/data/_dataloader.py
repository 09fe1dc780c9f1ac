"""The feed of an ordinary DataLoader over a map-style dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch.utils import data

from composer_core.basics.reproducibility import derive_seed, seed_context
from composer_core.data._feed import Feed, Fetched, Share, length_of, set_epoch
from composer_core.data._indexed import IndexedFeed
from composer_core.data._jobs import Job
from composer_core.data._order import SamplerOrder
from composer_core.data._samplers import is_sharded
from composer_core.data._sharing import check_distributed_sampler
from composer_core.data._workers import iterate, outlive, worker_options


class DataLoaderFeed(IndexedFeed):
    """An ordinary DataLoader, whose sampler, dataset, collation and workers are used while it is left untouched."""

    def __init__(
        self, loader: data.DataLoader[Any], seed: int, limit: int | None, share: Share, sharded: bool, training: bool
    ) -> None:
        batcher: Any = loader.batch_sampler
        is_plain = type(batcher) is data.BatchSampler
        sampler = batcher.sampler if is_plain else loader.sampler if batcher is None else batcher
        if not training and is_plain and type(sampler) is data.DistributedSampler and not sampler.drop_last:
            sampler = range(len(sampler.dataset))  # type: ignore[arg-type]  # its padding would count samples twice
        if share.size > 1 and not sharded:
            check_distributed_sampler(sampler, share, training)
        super().__init__(
            loader,
            seed,
            limit,
            share,
            items=length_of(sampler),
            per_batch=batcher.batch_size if is_plain else 1,
            drop_last=is_plain and batcher.drop_last,
            sharded=sharded or is_sharded(sampler),
        )
        self.gives_sample_indices = is_plain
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

    def _batches_ahead(self) -> int:
        return int(self.loader.num_workers * (self.loader.prefetch_factor or 0))

    def _load(self, jobs: Iterator[Job]) -> Iterator[Fetched]:
        if self._workers is None:
            return map(self._fetcher.__getitem__, jobs)
        self._queue.jobs = jobs
        return iterate(self._workers)


class _Queue:
    """A sampler whose jobs can be exchanged, so that persistent workers outlive an epoch."""

    jobs: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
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

    def __getitem__(self, job: Job) -> Fetched:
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
