"""A corner of the job's key-value store that no earlier process group has written to.

Ranks find each other's addresses under fixed keys in a store that the launcher keeps. It outlives both
``destroy_process_group`` and a restart by torchrun, and a rank that then reads an old address fails or hangs. Counting
meetings would not do, because ranks that crash lose count. So rank 0 makes up a name and hands it to the others.
"""

from __future__ import annotations

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as torch_dist

# Kept open: without a launcher rank 0 is the server, which must not close under a rank that is ahead of it.
_connections: dict[tuple[int, str, str], torch_dist.Store] = {}


def fresh_store(rank: int, world_size: int, timeout: float) -> torch_dist.Store:
    """Return an empty store that all ranks share. Every rank must call this."""
    key = (os.getpid(), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    if key not in _connections or not _answers(_connections[key]):
        _connections[key] = next(torch_dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
    store = _connections[key]
    store.set_timeout(timedelta(seconds=timeout))
    name = _hand_out_name(store, world_size, timeout) if rank == 0 else _ask_for_name(store, rank, timeout)
    return torch_dist.PrefixStore(name, store)


def _answers(store: torch_dist.Store) -> bool:
    try:
        store.num_keys()
    except torch_dist.DistNetworkError:
        return False
    return True


def _hand_out_name(store: torch_dist.Store, world_size: int, timeout: float) -> str:
    """Answer each rank's newest ticket until it confirms, since a ticket may be a dead process's."""
    name, deadline = f"composer/{uuid.uuid4()}", time.monotonic() + timeout
    missing = list(range(1, world_size))
    while missing := [rank for rank in missing if not store.check([f"{name}/confirmed/{rank}"])]:
        if time.monotonic() > deadline:
            raise _gave_up(0, f"rank {missing[0]}", timeout)
        for rank in missing:
            ticket = store.add(f"composer/tickets/{rank}", 0)
            store.set(f"composer/answers/{rank}/{ticket}", name)
        time.sleep(0.01)
    store.set(f"{name}/complete", "")
    return name


def _ask_for_name(store: torch_dist.Store, rank: int, timeout: float) -> str:
    ticket = store.add(f"composer/tickets/{rank}", 1)
    try:
        name = store.get(f"composer/answers/{rank}/{ticket}").decode()
        store.set(f"{name}/confirmed/{rank}", "")
        store.wait([f"{name}/complete"])  # a rank that failed inside torch would number its next group differently
    except torch_dist.DistStoreError:
        raise _gave_up(rank, "the others", timeout) from None
    return name


def _gave_up(rank: int, missing: str, timeout: float) -> TimeoutError:
    return TimeoutError(
        f"Rank {rank} waited {timeout:g} s for {missing}. Every rank must build the Trainer or call "
        "initialize_dist(). If one needs longer to get there, raise the Trainer's dist_timeout."
    )
