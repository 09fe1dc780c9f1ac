"""Where the console loggers write, and the line that shows progress there."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, TextIO

from tqdm import tqdm

from composer_logger_console._text import plain

_LEAST_BAR = 14  # columns, with the percentage and the brackets


class Stream:
    """A text stream, or ``'stdout'`` or ``'stderr'`` as they are at each write."""

    def __init__(self, stream: str | TextIO) -> None:
        self._stream = stream.lower() if isinstance(stream, str) else stream
        if self._stream not in ("stdout", "stderr") and not hasattr(stream, "write"):
            raise ValueError(f"The stream is 'stdout', 'stderr' or an open text file, not {stream!r}.")

    @property
    def file(self) -> Any:
        return getattr(sys, self._stream) if isinstance(self._stream, str) else self._stream

    @property
    def encoding(self) -> str:
        return str(getattr(self.file, "encoding", None) or "utf-8")

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a reader that left must not end the run
            self.file.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self.file.flush()

    def print(self, line: str) -> None:
        self.write(plain(line) + "\n")

    def can_redraw(self) -> bool:
        """Whether a carriage return starts the line again, as in a terminal or a notebook."""
        shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
        if hasattr(shell, "kernel") and self.file in (sys.stdout, sys.stderr):
            return True
        try:
            return bool(self.file.isatty()) and os.environ.get("TERM") != "dumb"
        except (AttributeError, ValueError):
            return False

    def width(self) -> int:
        try:
            return (os.get_terminal_size(self.file.fileno()).columns or 80) if self.file.isatty() else 100
        except (AttributeError, OSError, ValueError):
            return 80


class Display:
    """A line of progress: a bar that is drawn again in place, or one plain line after another in a pipe or file.

    tqdm lays it out and draws it. A ``tqdm`` object would also start a thread and fix multiprocessing's start method.
    """

    def __init__(self, stream: Stream) -> None:
        self.is_live = stream.can_redraw()
        self._stream, self._draw = stream, tqdm.status_printer(stream)
        self._bar, self._pause = "", 15.0

    def next_pause(self) -> float:
        """Return the seconds until the next update is due. Between plain lines they double."""
        self._pause = 0.2 if self.is_live else self._pause * 2
        return self._pause

    def update(self, title: str, fraction: float | None, details: list[str]) -> None:
        """Show how far some work has come. The ``details`` go from most to least important."""
        # The last column stays free, since some terminals wrap when it is written.
        width = self._stream.width() - 1 if self.is_live else None
        while width and details and len(", ".join([title, *details])) + _LEAST_BAR > width:
            details = details[:-1]
        meter = "" if fraction is None else " {n:3d}%|{bar}|" if self.is_live else " {n}%"
        line = tqdm.format_meter(
            n=int((fraction or 0) * 100),
            total=100,
            elapsed=0,
            ncols=width,
            prefix=plain(title),
            ascii="utf" not in self._stream.encoding.lower(),
            bar_format="[{desc}]" + meter + ("," if meter and details else "") + " {details}" * bool(details),
            details=", ".join(details),
        )
        if self.is_live:
            self._draw(line)
            self._bar = line
        else:
            self._stream.print(line)

    def print(self, line: str) -> None:
        """Print a line, above the bar if there is one."""
        bar = self._bar
        self.finish(keep=False)
        self._stream.print(line)
        if bar:
            self._draw(bar)
            self._bar = bar

    def finish(self, *, keep: bool) -> None:
        """Leave the bar standing, or take it away."""
        if self._bar:
            self._draw(self._bar if keep else "")
            self._stream.write("\n" if keep else "\r")
        self._bar = ""
