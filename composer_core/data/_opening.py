"""Choosing the feed that suits a dataloader."""

from __future__ import annotations

from torch.utils import data

from composer_core.basics.data_spec import DataSpec
from composer_core.data._dataloader import DataLoaderFeed
from composer_core.data._feed import Feed, ListFeed, Share, StreamFeed
from composer_core.data._indexed import BatchLoaderFeed
from composer_core.data.loader import BatchLoader
from composer_core.engine.state import State


def open_feed(state: State, spec: DataSpec, seed: int, subset_num_batches: int | None, *, training: bool) -> Feed:
    """Return the feed that suits a dataloader."""
    if subset_num_batches is not None and (not isinstance(subset_num_batches, int) or subset_num_batches < -1):
        raise ValueError(f"A subset is a number of batches, or -1 for all of them, not {subset_num_batches!r}.")
    loader, limit = spec.dataloader, None if subset_num_batches == -1 else subset_num_batches
    share = Share(state.parallelism.data_rank, state.parallelism.data_world_size)
    if isinstance(loader, BatchLoader):
        return BatchLoaderFeed(loader, seed, limit, share, spec.sharded)
    is_ordinary = isinstance(loader, data.DataLoader) and type(loader).__iter__ is data.DataLoader.__iter__
    if is_ordinary and not isinstance(loader.dataset, data.IterableDataset):  # type: ignore[attr-defined]
        return DataLoaderFeed(loader, seed, limit, share, spec.sharded, training)  # type: ignore[arg-type]
    return (ListFeed if isinstance(loader, (list, tuple)) else StreamFeed)(loader, seed, limit, share)
