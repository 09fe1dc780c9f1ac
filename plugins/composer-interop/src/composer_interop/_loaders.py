"""The loaders and streams of torchdata, Hugging Face datasets, Accelerate and MosaicML Streaming."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from composer_core import dist
from composer_core.loader import LoaderAdapter
from composer_interop._classes import imported

_TORCHDATA = "torchdata.stateful_dataloader"
_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


def adapt_loader(loader: Any) -> LoaderAdapter | None:
    """Return the adapter of a loader that this package knows."""
    _warn_of_lost_bounds(getattr(loader, "collate_fn", None))
    if isinstance(loader, imported("torchdata.nodes.loader.Loader")):
        return _Nodes(loader)
    dataset = getattr(loader, "dataset", loader)
    if _is_streaming_dataset(dataset) and hasattr(loader, "batch_size") and dataset is not loader:
        return _Streaming(loader)
    is_prepared = issubclass(type(loader), imported("accelerate.data_loader.DataLoaderAdapter"))
    if _has_shuffle_buffer(dataset) or (is_prepared and not loader.use_stateful_dataloader):
        return LoaderAdapter(loader, replay=True)
    own_iter = getattr(imported(f"{_TORCHDATA}.StatefulDataLoader"), "__iter__", None)
    is_stateful = isinstance(loader, data.DataLoader) and type(loader).__iter__ is own_iter
    has_its_sampler = type(loader) is data.DataLoader and _plain(loader.sampler) is not loader.sampler
    if is_stateful or has_its_sampler:
        return _Torchdata(loader)
    has_whole_state = is_prepared or isinstance(dataset, imported("datasets.iterable_dataset.IterableDataset"))
    return LoaderAdapter(loader) if has_whole_state else None


def _warn_of_lost_bounds(collate: Any) -> None:
    flattens = isinstance(collate, imported("transformers.data.data_collator.DataCollatorWithFlattening"))
    if flattens and not collate.return_flash_attn_kwargs and dist.get_global_rank() == 0:
        warnings.warn(
            "A flattened batch without its sequence bounds counts as one sample, and is never split. Pass "
            "DataCollatorWithFlattening(return_flash_attn_kwargs=True).",
            stacklevel=2,
        )


def _has_shuffle_buffer(dataset: Any) -> bool:
    """Whether a Hugging Face stream may hold samples that its state leaves out."""
    if not isinstance(dataset, imported("datasets.iterable_dataset.IterableDataset")):
        return isinstance(dataset, data.IterableDataset) and _has_shuffle_buffer(getattr(dataset, "dataset", None))
    # The steps are private. Where they cannot be read, replaying is always right.
    buffer = imported("datasets.iterable_dataset.BufferShuffledExamplesIterable")
    last = getattr(dataset, "_ex_iterable", None)
    return not buffer or last is None or any(isinstance(step, buffer) for step in _steps(last))


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for source in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ()):
        yield from _steps(source)


class _Torchdata(LoaderAdapter):
    """A ``StatefulDataLoader``, or a DataLoader with one of torchdata's samplers."""

    def state(self, batches: int) -> Any:
        loader = self.loader
        outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        sampler = outer.sampler if type(outer) in _batchers() else outer
        needs_state = isinstance(loader.dataset, data.IterableDataset) or hasattr(loader.dataset, "load_state_dict")
        if needs_state or type(sampler) in (data.SequentialSampler, data.DistributedSampler):
            return super().state(batches)
        generator = getattr(sampler, "generator", None)
        keeps_its_own = hasattr(sampler, "load_state_dict") or _plain(sampler) is not sampler
        if generator is not None and (generator is loader.generator or not keeps_its_own):
            return None  # no state holds it, and merely asking for one may draw from it
        state = super().state(batches)
        return state if state and _holds_the_sampler(state, sampler is not outer) else None

    def seek(self, state: Any, epoch: int, batch: int) -> bool:
        restored = super().seek(state, epoch, batch)
        if batch or not restored or isinstance(self.loader.dataset, data.IterableDataset):
            return restored
        if state.get("_iterator_finished") or not _has_begun(state):
            return True
        next(iter(self.loader), None)  # a sampler keeps its loaded place until it is read, and that epoch is over
        return False

    def as_dataloader(self) -> data.DataLoader[Any] | None:
        loader, batcher = self.loader, self.loader.batch_sampler
        keeps_state = type(loader) is not data.DataLoader and hasattr(loader.dataset, "load_state_dict")
        if keeps_state or isinstance(loader.dataset, data.IterableDataset):
            return None
        options = {name: getattr(loader, name) for name in _OPTIONS}
        if batcher is None:
            return data.DataLoader(loader.dataset, None, sampler=_plain(loader.sampler), **options)
        return data.DataLoader(loader.dataset, batch_sampler=_plain(batcher), **options)


def _holds_the_sampler(state: dict[str, Any], is_batched: bool) -> bool:
    """Whether a state has the sampler's own. Without it, torchdata skips through an order that is drawn anew."""
    main = state.get("_snapshot", {}).get("_main_snapshot", state)
    outer, iterator = main.get("_index_sampler_state"), main.get("_sampler_iter_state")
    if is_batched:
        return not {"sampler_state", "sampler_iter_state"}.isdisjoint(iterator or ())
    return outer is not None or iterator is not None


def _batchers() -> tuple[Any, ...]:
    return data.BatchSampler, imported(f"{_TORCHDATA}.sampler.BatchSampler")


def _has_begun(state: dict[str, Any]) -> bool:
    in_workers = state.get("_steps_since_snapshot") or state.get("_snapshot", {}).get("_snapshot_step")
    return bool(in_workers or state.get("_num_yielded"))


class _Nodes(LoaderAdapter):
    """A ``nodes.Loader``. Left to itself, it takes a state at an epoch's last batch for the next epoch's start."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._restarts = loader.restart_on_stop_iteration

    def state(self, batches: int) -> Any:
        self.loader.restart_on_stop_iteration = self._restarts
        return super().state(batches)

    def seek(self, state: Any, epoch: int, batch: int) -> bool:
        if state is None or batch or not state["num_yielded"]:
            self.loader.restart_on_stop_iteration = False
            return super().seek(state, epoch, batch)
        self.loader.root.reset(state["root"])
        next(self.loader.root, None)  # the nodes count an epoch only once it has been read
        return False


def _plain(sampler: Any) -> Any:
    """Return torch's sampler for the one of torchdata that only adds a state to it."""
    kind = type(sampler)
    if kind in _batchers():
        return data.BatchSampler(_plain(sampler.sampler), sampler.batch_size, sampler.drop_last)
    if kind is imported(f"{_TORCHDATA}.sampler.RandomSampler"):
        return data.RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
    if kind is imported(f"{_TORCHDATA}.sampler.StatefulDistributedSampler"):
        names = ("dataset", "num_replicas", "rank", "shuffle", "seed", "drop_last")
        return data.DistributedSampler(**{name: getattr(sampler, name) for name in names})
    return sampler


def _is_streaming_dataset(dataset: Any) -> bool:
    method = getattr(type(dataset), "state_dict", None)
    return callable(method) and {"num_samples", "from_beginning"} <= inspect.signature(method).parameters.keys()


class _Streaming(LoaderAdapter):
    """A loader over a ``StreamingDataset``, which shards itself and is told how many samples all ranks have taken."""

    fits_any_ranks = True

    def state(self, batches: int) -> Any:
        dataset = self.loader.dataset
        readers = dist.get_world_size() // (getattr(dataset, "replication", None) or 1)
        size = self.loader.batch_size or dataset.batch_size
        state = dataset.state_dict(batches * size * readers, False)
        return {**state, "sample_in_epoch": min(state["sample_in_epoch"], dataset.epoch_size)}  # a last batch is short

    def seek(self, state: Any, epoch: int, batch: int) -> bool:
        dataset = self.loader.dataset
        if state is None:
            dataset.next_epoch = epoch
            return False
        dataset.load_state_dict(state if batch else {**state, "epoch": state["epoch"] + 1, "sample_in_epoch": 0})
        return batch > 0
