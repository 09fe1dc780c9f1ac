"""Telling a loader, and the datasets inside it, which run they serve."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from composer_core.engine.state import State

_WRAPPED = ("dataset", "_whole")  # of a DataLoader or a Subset, and of a LoaderSubset


def join_run(source: Any, state: State, outer: tuple[int, ...] = ()) -> bool:
    """Call ``join_run(model, data_version)`` on whatever has it. Return whether one now holds other samples."""
    if hasattr(type(source), "join_run"):
        return bool(source.join_run(state.model, state._data_version))
    if id(source) in outer:
        return False
    own = getattr(source, "__dict__", {})
    inner = source.datasets if isinstance(source, data.ConcatDataset) else [own[key] for key in _WRAPPED if key in own]
    changes = [join_run(one, state, (*outer, id(source))) for one in inner]
    if any(changes):
        _count_again(source)
    return any(changes)


def _count_again(wrapper: Any) -> None:
    """Bring up to date what a wrapper worked out from its dataset, or refuse if there is no telling."""
    batcher = getattr(wrapper, "batch_sampler", None)
    sampler = batcher.sampler if type(batcher) is data.BatchSampler else None
    if isinstance(wrapper, data.ConcatDataset):
        wrapper.cumulative_sizes = wrapper.cumsum(wrapper.datasets)
    elif type(sampler) is data.DistributedSampler:
        settings = {key: getattr(sampler, key) for key in ("num_replicas", "rank", "shuffle", "seed", "drop_last")}
        counted: Any = data.DistributedSampler(sampler.dataset, **settings)
        sampler.num_samples, sampler.total_size = counted.num_samples, counted.total_size
    elif type(sampler) not in (data.RandomSampler, data.SequentialSampler):
        raise ValueError(
            f"The checkpoint was trained on another split of the data than this {type(wrapper).__name__} was built "
            "from. Call dataset.pin_data_version(1) before you build it, or pin 2 if the weights never saw this data."
        )
