"""Writing checkpoints on another thread, so that training stops only for a copy in memory."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from composer_background_save._staging import Staging, room_for
from composer_core.callback import Callback
from composer_core.checkpoint import CheckpointSaver
from composer_core.hookspecs import hookimpl
from composer_core.logger import Logger
from composer_core.state import State

__all__ = ["BackgroundSaving"]

_ROOM_FOR_THE_REST = 1 << 22  # bytes. A checkpoint that needs more gets new memory when it is copied


class BackgroundSaving(Callback):
    """Makes the run's savers copy each checkpoint in host memory, and write the copy while training goes on."""

    def __init__(self) -> None:
        self._writer: ThreadPoolExecutor | None = None
        self._spare: list[Staging] = []
        self._reserving: Future[None] | None = None

    def fit_start(self, state: State, logger: Logger) -> None:
        """Refuse a run that saves nothing."""
        if not any(isinstance(callback, CheckpointSaver) for callback in state.callbacks):
            raise ValueError("BackgroundSaving has no checkpoints to write. Give the Trainer a save_folder.")

    def batch_end(self, state: State, logger: Logger) -> None:
        """Once the optimizers have their state, let the thread get the memory for the first copy ready."""
        if self._writer is None and state.is_rank_zero:
            moments = [list(optimizer.state.values()) for optimizer in state.optimizers]
            size = room_for([[*state.model.parameters(), *state.model.buffers()], moments, state.weight_sets])
            self._spare = [Staging()]
            self._reserving = self._thread().submit(self._spare[0].reserve, size + _ROOM_FOR_THE_REST)

    def _thread(self) -> ThreadPoolExecutor:
        self._writer = self._writer or ThreadPoolExecutor(1, "composer-save")  # one thread keeps the writes in order
        return self._writer

    @hookimpl
    def store_checkpoint(
        self, contents: dict[str, Any], proceed: Callable[[dict[str, Any]], Future[Any] | None]
    ) -> Future[None]:
        """Copy the contents, and queue their write."""
        if self._reserving is not None:
            self._reserving.result()
        staging = self._spare.pop() if self._spare else Staging()
        return self._thread().submit(self._write, staging.copy(contents), staging, proceed)

    def _write(self, copy: dict[str, Any], staging: Staging, proceed: Callable[..., Future[Any] | None]) -> None:
        try:
            if (later := proceed(copy)) is not None:
                later.result()
        finally:
            self._spare = [staging]

    def post_close(self) -> None:
        """Wait for a write that is under way, and end the thread."""
        if self._writer is not None:
            self._writer.shutdown()
        self._writer, self._spare, self._reserving = None, [], None
