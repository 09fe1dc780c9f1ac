"""Holding the savers' folders for a fit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from composer_core.checkpoint import CheckpointError, CheckpointSaver
from composer_core.checkpoint._patience import on_rank_zero
from composer_core.engine.state import State
from composer_core.trainer._fits import Fits


def savers_of(state: State) -> list[CheckpointSaver]:
    """Return the run's savers."""
    return [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]


@contextlib.contextmanager
def holding_folders(state: State) -> Iterator[None]:
    """Take the folders, and keep them for the script's next fit unless this one fails."""
    savers = savers_of(state)
    locks = [saver._open(state.run_name).run.lock for saver in savers]
    try:
        for saver, lock in zip(savers, locks, strict=True):
            saver._take(state)
            lock.set_busy(True)
        yield
    except BaseException:
        for lock in locks:
            lock.release()
        raise
    for lock in locks:
        lock.set_busy(False)


@contextlib.contextmanager
def noting_the_ending(state: State, fits: Fits) -> Iterator[None]:
    """Tell the record of the fits, and the manifests, why the block's fit ended."""
    savers = savers_of(state)
    try:
        yield
    except BaseException as error:
        fits.fail("error" if isinstance(error, Exception) else "signal")
        for saver in () if isinstance(error, CheckpointError) else savers:
            saver._note_failure(state)
        raise
    fits.end(is_resumable=any(saver._continues for saver in savers))
    for saver in savers:
        on_rank_zero(functools.partial(saver._note_ending, state))
