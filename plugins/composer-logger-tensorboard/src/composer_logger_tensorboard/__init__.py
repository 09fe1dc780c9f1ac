"""Log to TensorBoard."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from composer_core.file_helpers import format_name, is_url
from composer_logger_support import BackgroundDestination, Record, Run, Sink, flatten, numbers
from composer_logger_tensorboard._events import append, shown_from

__all__ = ["TensorboardLogger"]


class TensorboardLogger(BackgroundDestination):
    """Writes TensorBoard's event files from rank zero. Tables and hyperparameters appear as text.

    Args:
        log_dir: The run goes in ``<log_dir>/<run_name>``. Defaults to ``tensorboard_logs``.
        log_interval: Ask for the loss of every this many batches.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, log_interval: int = 1) -> None:
        super().__init__(log_interval)
        self.log_dir = "tensorboard_logs" if log_dir is None else os.fspath(log_dir)
        if is_url(self.log_dir):
            raise ValueError("TensorboardLogger writes to a local folder. For a URL, use ObjectStoreLogger.")

    def make_sink(self, run: Run, *, is_resumed: bool) -> Sink:
        """Create the run's folder."""
        folder = Path(self.log_dir, format_name("{run_name}", run.name)).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return _EventSink(folder, run)


class _EventSink(Sink):
    """Appends to an event file of its own. What earlier processes wrote stays in view until training repeats it."""

    def __init__(self, folder: Path, run: Run) -> None:
        self._folder, self._run = folder, run
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.composer"  # read in the order of their names
        self._settings: dict[str, Any] = {}
        self._at_step: list[Any] = []
        self._later_tags: set[str] = set()
        self._own: list[Any] | None = None  # kept while a rewind, which would hide them, is still to come

    def connect(self) -> None:
        earlier = sorted(path for path in self._folder.glob("*tfevents*") if path != self._path and path.is_file())
        if not earlier:
            append(self._path, [self._start()])
            return
        shown = shown_from(earlier, self._run.step)
        self._at_step, self._own = [event for event in shown if event.step == self._run.step], []
        self._later_tags = {tag for event in shown if event.step > self._run.step for tag in _tags(event)}

    def rewind(self) -> None:
        if self._own is not None:
            covered = [event for event in self._at_step if event.wall_time <= self._run.time / 1e6]
            append(self._path, [self._start(), *covered, *self._own])
            self._at_step, self._later_tags, self._own = [], set(), None

    def _start(self) -> Any:
        """Return the event that hides all that came before it from the checkpoint's step on, that step included."""
        return Event(wall_time=time.time(), step=self._run.step, session_log=SessionLog(status=SessionLog.START))

    def write(self, records: Sequence[Record]) -> None:
        if records[0].kind == "file":
            records[0].copy_into(self._folder / "files")
            return
        events = [Event(wall_time=r.time / 1e6, step=r.step, summary=Summary(value=self._values(r))) for r in records]
        if self._own is None:
            append(self._path, events)
        else:
            self._write_before_training(records, events)
            self._own += events

    def _write_before_training(self, records: Sequence[Record], events: list[Any]) -> None:
        """TensorBoard's fast loader ends a curve where its step goes back, so such a point gets a run of its own."""
        here: list[Any] = []
        apart: list[Any] = []
        for record, event in zip(records, events, strict=True):
            if not any((event.step, event.summary) == (held.step, held.summary) for held in self._at_step):
                (apart if not record.in_fit and self._later_tags & _tags(event) else here).append(event)
        append(self._folder / f"step-{self._run.step}" / self._path.name, apart)
        append(self._path, here)

    def _values(self, record: Record) -> Iterator[Any]:
        if record.kind == "images":
            for suffix, png in record.data.pictures().items():
                yield Summary.Value(tag=record.name + suffix, image=Summary.Image(encoded_image_string=png))
        elif record.kind == "table":
            yield _text(record.name, _markdown(record.data["columns"], record.data["rows"]))
        elif record.kind == "hyperparameters":
            self._settings.update(flatten(record.data))  # a later text at the same step replaces this one
            yield _text("hyperparameters", _markdown(["name", "value"], self._settings.items()))
        else:
            yield from _scalars(record.data)
            yield from (_text(name, _escape(value)) for name, value in flatten(record.data) if isinstance(value, str))


def _tags(event: Any) -> set[str]:
    return {value.tag for value in event.summary.value}


def _scalars(metrics: dict[str, Any]) -> list[Any]:
    return [Summary.Value(tag=name, simple_value=value) for name, value in numbers(metrics)]


def _text(tag: str, markdown: str) -> Any:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = TensorProto(dtype="DT_STRING", string_val=[markdown.encode(errors="replace")])
    return Summary.Value(tag=tag, metadata=metadata, tensor=tensor)


def _markdown(columns: list[str], rows: Iterable[Iterable[Any]]) -> str:
    heading, *body = (f"| {' | '.join(map(_escape, row))} |" for row in [columns, *rows])
    return "\n".join([heading, "|" + " --- |" * len(columns), *body])


def _escape(value: Any) -> str:
    """Keep text from being read as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>&|#\r\n]", lambda match: f"&#{ord(match[0])};", str(value))
