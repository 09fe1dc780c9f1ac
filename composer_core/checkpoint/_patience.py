"""Waiting for another rank's disk or network for longer than a collective would."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from composer_core.basics import dist

_T = TypeVar("_T")
_REPORT_SECONDS = 0.25


def patiently(work: Callable[[], _T]) -> _T:
    """Do this rank's ``work``, which uses no collective, and wait for every rank's. The busy ones keep saying so."""
    if dist.get_world_size() == 1:
        return work()
    is_done = threading.Event()
    waited: Future[None] = Future()

    def report() -> None:
        try:
            while any(dist.vote([not is_done.wait(_REPORT_SECONDS)])):
                pass
        except Exception as error:
            waited.set_exception(error)
        else:
            waited.set_result(None)

    threading.Thread(target=report, name="composer-still-busy", daemon=True).start()
    try:
        return work()
    finally:
        is_done.set()
        waited.result()


def on_rank_zero(work: Callable[[], _T]) -> _T:
    """``dist.from_rank_zero`` for work that may take longer than ``dist_timeout``."""
    if dist.get_global_rank() == 0:
        return dist.from_rank_zero(lambda: patiently(work))
    patiently(lambda: None)
    return dist.from_rank_zero(work)
