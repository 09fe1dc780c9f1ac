"""A worker process that leaves when the trainer tells it to or is gone, and not for a signal to the whole job.

Ctrl-C and a scheduler's SIGTERM reach every process. A worker that died of them would make torch raise in the trainer
before it had saved. So the trainer's own ``terminate()`` goes through a pipe instead.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from multiprocessing import util
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from composer_core.basics._processes import die_with_parent

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_LEAVE = 2.0


class _Worker(BaseProcess):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._dismissal, self._dismiss = multiprocessing.Pipe(duplex=False)
        self._is_from_main_thread = threading.current_thread() is threading.main_thread()
        # At exit, multiprocessing sends SIGTERM without calling terminate(), and then waits for ever.
        util.Finalize(self, _terminate, args=(weakref.ref(self),), exitpriority=0)

    def run(self) -> None:
        if self._is_from_main_thread:  # this also ends a worker that hangs with the interpreter's lock
            die_with_parent()
        threading.Thread(target=self._leave_when_told, args=(os.getppid(),), daemon=True).start()
        super().run()

    def _leave_when_told(self, parent: int) -> None:
        trainer = multiprocessing.parent_process()  # under forkserver that is not the system's parent
        assert trainer is not None
        # The sentinel alone would stay open for as long as anything else that the trainer forked.
        while os.getppid() == parent and not wait([self._dismissal, trainer.sentinel], timeout=1):
            pass
        os._exit(0)  # torch takes any other status for a crash

    def terminate(self) -> None:
        if self.is_alive():
            self._dismiss.send_bytes(b"leave")
            self.join(_SECONDS_TO_LEAVE)
            self.kill()


def _terminate(reference: weakref.ref[_Worker]) -> None:
    if (worker := reference()) is not None:
        worker.terminate()


class _Spawned(_Worker, multiprocessing.context.SpawnProcess):
    pass


_WORKERS: dict[str, type[_Worker]] = {"spawn": _Spawned}

if sys.platform != "win32":

    class _Forked(_Worker, multiprocessing.context.ForkProcess):
        pass

    class _Served(_Worker, multiprocessing.context.ForkServerProcess):
        pass

    _WORKERS |= {"fork": _Forked, "forkserver": _Served}


class WorkerContext(BaseContext):
    """The user's ``multiprocessing_context``, or the default one, with processes of the kind above."""

    def __init__(self, context: BaseContext | None) -> None:
        self._users = context

    def get_context(self, method: str | None = None) -> Any:
        return (self._users or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method(allow_none)

    def Process(self, **arguments: Any) -> Any:
        return _WORKERS.get(self.get_start_method(), self.get_context().Process)(**arguments)


def sit_out_signals() -> None:
    """Call this in a worker, after torch has set its handlers.

    A program that the data set starts would inherit a signal that is ignored or blocked, but it inherits no handler.
    """
    if not isinstance(multiprocessing.current_process(), _Worker):
        return
    for number in _SIGNALS:
        signal.signal(number, _sit_out)
        with contextlib.suppress(AttributeError):  # not on Windows
            signal.siginterrupt(number, False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_heed_signals)


def _sit_out(number: int, frame: Any) -> None:
    """Leave the signal to the trainer."""


def _heed_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
