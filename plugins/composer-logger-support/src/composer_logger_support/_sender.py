"""Delivering records from a thread, so that a slow or failing destination holds nothing up."""

from __future__ import annotations

import abc
import itertools
import threading
import warnings
from collections import deque
from collections.abc import Sequence

import tenacity

from composer_logger_support._records import Record

MAX_RECORDS = 50_000
MAX_BYTES = {"images": 256 << 20, "file": 4 << 30}
_SERIES = ("metrics", "traces")


class Sink(abc.ABC):
    """The client's side of a destination. It runs on one background thread, and what fails is tried again.

    Attributes:
        period: The seconds between deliveries.
        batch_size: The most records in one call of ``write``.
    """

    period = 2.0
    batch_size = 1000

    @abc.abstractmethod
    def connect(self) -> None:
        """Open the destination, and find where a resumed run left off. Remove nothing: it may only evaluate."""

    def rewind(self) -> None:
        """Set aside what other processes logged after the checkpoint, now that training is about to repeat it."""

    @abc.abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """Store some metrics and traces, or one record of another kind."""

    def disconnect(self) -> None:
        """Close the destination, if ``connect`` succeeded."""

    def is_refusal(self, error: Exception) -> bool:
        """Whether the records themselves are at fault, so that sending them again would not help."""
        return isinstance(error, (TypeError, ValueError, FileExistsError, IsADirectoryError, NotADirectoryError))


class Sender:
    """A bounded queue in front of a sink. Its methods belong to the training thread, which also gives its warnings.

    The sink has a daemon thread. Python joins an executor's threads at exit, and would wait for ever on one that hangs.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: deque[tuple[Record, int]] = deque()
        self._bytes = dict.fromkeys(MAX_BYTES, 0)
        self._notes: deque[str] = deque()
        self._changed, self._wake = threading.Condition(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_connected = self._is_closing = self._is_last = self._is_abandoned = False
        self._is_failing = self._is_lagging = self._must_rewind = False
        self._dropped = 0

    def start(self, sink: Sink) -> None:
        """Begin to deliver, starting with what is waiting."""
        self._thread = threading.Thread(target=self._run, args=(sink,), name=self._name, daemon=True)
        self._thread.start()

    def rewind(self) -> None:
        """Have the sink rewound before it gets any record that is queued from now on."""
        self._must_rewind = True
        self.nudge()

    def has_room(self, kind: str, size: int = 0) -> bool:
        """Whether a record fits. If not, it counts as dropped. One alone always fits, however large."""
        held = self._bytes.get(kind, 0)
        if len(self._queue) < MAX_RECORDS and not (held and held + size > MAX_BYTES[kind]):
            return True
        if not self._dropped:
            self._notes.append("is too far behind, and drops new records until there is room. Training goes on.")
        self._dropped += 1
        self._warn()
        return False

    def put(self, record: Record, size: int = 0) -> None:
        """Queue a record for which there is room."""
        if size:
            with self._changed:
                self._bytes[record.kind] += size
        self._queue.append((record, size))
        if size or len(self._queue) == MAX_RECORDS // 10:
            self.nudge()
        self._warn()

    def nudge(self) -> None:
        """Have what is waiting delivered now, unless the destination is failing."""
        if not self._is_failing:
            self._wake.set()

    def flush(self, seconds: float) -> None:
        """Wait until all is delivered, but not for a destination that is failing or was too slow the last time."""
        if self._thread is None or not self._thread.is_alive() or self._is_abandoned:  # no thread survives a fork
            return
        self.nudge()
        if not self._is_lagging:
            with self._changed:
                self._is_lagging = not self._changed.wait_for(
                    lambda: self._is_failing or (self._is_connected and not self._queue and not self._must_rewind),
                    seconds,
                )
        self._warn()

    def close(self, seconds: float) -> None:
        """Make a last attempt, and say what was lost."""
        self._is_closing = True
        self._wake.set()
        if self._thread is threading.current_thread():  # the garbage collector closed a dropped Trainer from here
            return
        if self._thread is not None:
            self._thread.join(seconds)
        self._is_abandoned = True
        if self._thread is not None and (lost := self._dropped + len(self._queue)):
            self._notes.append(f"closed with {lost} records not delivered.")
        self._warn()

    def _warn(self) -> None:
        while self._notes:
            warnings.warn(f"{self._name} {self._notes.popleft()}", stacklevel=2)

    def _run(self, sink: Sink) -> None:
        deliver = tenacity.Retrying(
            wait=tenacity.wait_exponential(2 * sink.period, max=60),
            sleep=self._pause,
            after=self._note_failure,
            stop=lambda _: self._is_last,
            retry_error_callback=lambda _: None,
        )
        while not self._is_last:
            deliver(self._deliver, sink)
            self._pause(0 if self._is_last else sink.period)
        try:
            if self._is_connected:
                sink.disconnect()
        except Exception as error:
            self._notes.append(f"did not close cleanly ({error!r}).")

    def _pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.notify_all()
        self._wake.wait(seconds)
        self._wake.clear()

    def _note_failure(self, attempt: tenacity.RetryCallState) -> None:
        if attempt.outcome and not self._is_failing:
            error = attempt.outcome.exception()
            self._notes.append(f"is failing ({error!r}). Training goes on, and records wait for another attempt.")
        self._is_failing = True

    def _deliver(self, sink: Sink) -> None:
        """Send what is waiting now."""
        self._is_last = self._is_closing
        if not self._is_connected:
            sink.connect()
            self._is_connected = True
        left = len(self._queue)  # counted first, so that none of these can have followed an unseen request
        if self._must_rewind:
            sink.rewind()
            self._must_rewind = False
        while left and not self._is_abandoned:
            left -= self._write_next(sink, min(left, sink.batch_size))
        self._is_failing = False
        self._is_lagging &= len(self._queue) > sink.batch_size

    def _write_next(self, sink: Sink, most: int) -> int:
        waiting = (self._queue[index][0] for index in range(most))
        records = list(itertools.takewhile(lambda record: record.kind in _SERIES, waiting)) or [self._queue[0][0]]
        try:
            sink.write(records)
        except Exception as error:
            if not sink.is_refusal(error):
                raise
            self._notes.append(f"could not store {records[0].name or records[0].kind!r} ({error!r}).")
        for _ in records:
            self._release(*self._queue[0])
            self._queue.popleft()
        return len(records)

    def _release(self, record: Record, size: int) -> None:
        if size:
            with self._changed:
                self._bytes[record.kind] -= size
        if record.kind == "file":
            record.data.unlink(missing_ok=True)
