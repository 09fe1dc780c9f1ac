"""Turning SIGTERM and Ctrl-C into a request to save and stop."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from composer_core.basics import dist
from composer_core.engine.state import State
from composer_core.trainer._watchdog import VARIABLE, patience, wait_for_standstill

_SECONDS_TO_UNWIND = 10
_restorers: list[Callable[[], None]] = []


class Interruption:
    """Holds a signal back until the loop reaches a point from which it can resume, or is found to be stuck.

    A second Ctrl-C acts at once.
    """

    def __init__(self, state: State) -> None:
        self.signal = 0
        self._state, self._is_stuck = state, False

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Catch the signals inside a block, where Python allows it, and then put their handlers back."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        seconds, is_over = patience(), threading.Event()
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (None, signal.SIG_IGN)]
        with contextlib.ExitStack() as afterwards, _handling(numbers, self._note) as arrivals:
            watch = threading.Thread(target=self._watch, args=(arrivals, seconds, is_over), daemon=True)
            watch.start()
            afterwards.callback(watch.join, _SECONDS_TO_UNWIND)
            try:
                yield
            except Exception:
                if self.signal:  # it may have ended a program that the data set reads from
                    name = signal.Signals(self.signal).name
                    warnings.warn(f"The run had been sent {name}, which may be the cause of its error.", stacklevel=1)
                raise
            finally:
                is_over.set()

    def _note(self, number: int, frame: Any) -> None:
        if self.signal and number == signal.SIGINT and not _is_launched():
            raise KeyboardInterrupt
        self.signal = number
        if self._is_stuck:
            self.end_run()

    def _watch(self, arrivals: Iterator[int], seconds: float, is_over: threading.Event) -> None:
        number = next(arrivals, None)
        if number is None or (standstill := wait_for_standstill(self._state, seconds, is_over)) is None:
            return
        who = f"Rank {dist.get_global_rank()}" if dist.get_world_size() > 1 else "The run"
        with contextlib.suppress(OSError, ValueError):  # a full disk or a closed terminal must not keep it alive
            print(
                f"{who} was sent {signal.Signals(number).name} and has been {standstill}. It ends without a last "
                f"checkpoint; the earlier ones are intact. To wait longer, set {VARIABLE} to more seconds.",
                file=sys.stderr,
                flush=True,
            )
        self._is_stuck = True
        _signal_main_thread(number)
        may_kill = number == signal.SIGTERM or _is_launched()  # Ctrl-C must not cost a notebook its kernel
        if may_kill and not is_over.wait(_SECONDS_TO_UNWIND):  # it is stuck in compiled code
            os._exit(128 + number)

    def end_run(self) -> NoReturn:
        """Leave as the signal would have."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.signal)


def _is_launched() -> bool:
    """torchrun passes Ctrl-C on, so one press can come twice."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _signal_main_thread(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[Iterator[int]]:
    """Handle signals, and give them to another thread as well: the handler waits until the main one runs Python."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    earlier_handlers = {number: signal.signal(number, handler) for number in numbers}

    def arrivals() -> Iterator[int]:
        with reader:
            while byte := reader.recv(1):
                if earlier_descriptor != -1:  # an event loop's
                    with contextlib.suppress(OSError):
                        os.write(earlier_descriptor, byte)
                if byte[0] in numbers:
                    yield byte[0]

    def restore() -> None:
        for number, earlier in earlier_handlers.items():
            signal.signal(number, earlier)
        signal.set_wakeup_fd(earlier_descriptor)
        writer.close()

    _restorers.append(restore)
    try:
        yield arrivals()
    finally:
        if restore in _restorers:
            _restorers.remove(restore)
            restore()


def _restore_all() -> None:
    """A forked child has no loop to act on SIGTERM, so it would ignore it, and a ``Pool`` could never be ended.

    It goes on sitting out the first Ctrl-C: it may be another library's worker, whose batch the loop is waiting for.
    """
    while _restorers:
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        _restorers.pop()()
        if on_ctrl_c is not None:
            signal.signal(signal.SIGINT, on_ctrl_c)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_restore_all)
