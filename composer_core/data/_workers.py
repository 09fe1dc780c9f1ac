"""The worker processes of the DataLoaders that stand in for a user's."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from composer_core.data._worker_process import WorkerContext, sit_out_signals

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the arguments that give another DataLoader the same workers as ``loader``, delivering in order."""
    options = {name: getattr(loader, name) for name in _OPTIONS}
    if loader.num_workers:
        options["multiprocessing_context"] = WorkerContext(loader.multiprocessing_context)
    return {**options, "worker_init_fn": functools.partial(_start_worker, loader.worker_init_fn)}


def outlive(owner: object, workers: object) -> None:
    """Keep a loader or its iterator until just after ``owner`` is gone. It must not refer to the owner.

    The cycle collector would close its queues before it had told its workers to leave, and then wait 5 s for each.
    """
    weakref.finalize(owner, id, workers).atexit = False


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """Return ``iter(loader)``, with workers that leave promptly however it is dropped."""
    iterator = iter(loader)
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return iterator
    reader = (batch for batch in iterator)
    outlive(reader, iterator)
    return reader


def _start_worker(users_init: Callable[[int], None] | None, worker_id: int) -> None:
    sit_out_signals()
    if users_init is not None:
        users_init(worker_id)
