"""Where traces are written."""

from __future__ import annotations

import os
from pathlib import Path

from composer_core import dist
from composer_core.file_helpers import format_name, is_url
from composer_core.state import State


class TraceFiles:
    """One rank's traces in a local folder. Without ``overwrite``, a name that is taken gets a number."""

    def __init__(self, folder: str | os.PathLike[str], filename: str, overwrite: bool, keep: int) -> None:
        if is_url(folder):
            raise ValueError("Traces go to a local folder, not a URL. Add an ObjectStoreLogger to upload them.")
        self._folder, self._filename, self._overwrite, self._keep = folder, filename, overwrite, keep
        self._written: list[Path] = []

    def check(self, state: State, *other_templates: str | None) -> None:
        """Raise now if a name cannot be filled in, or would be the same on two ranks."""
        for template in filter(None, other_templates):
            format_name(template, state.run_name, state.timestamp)
        path = self._path(state, self._filename)
        if dist.get_world_size() > 1 and "rank}" not in f"{self._folder}{self._filename}":
            raise ValueError(f"Every rank would write the trace {path}. Put {{rank}} in its name.")
        path.parent.mkdir(parents=True, exist_ok=True)

    def _path(self, state: State, filename: str) -> Path:
        return Path(*(format_name(part, state.run_name, state.timestamp) for part in (self._folder, filename)))

    def free_path(self, state: State, filename: str) -> Path:
        """Return where to write a file of this name."""
        path = wanted = self._path(state, filename)
        wanted.parent.mkdir(parents=True, exist_ok=True)
        (stem, dot, suffixes), number = wanted.name.partition("."), 1
        while path.exists() and not self._overwrite:
            number += 1
            path = wanted.with_name(f"{stem}-{number}{dot}{suffixes}")
        return path

    def next_path(self, state: State) -> Path:
        """Return where to write this rank's next trace."""
        self._written.append(self.free_path(state, self._filename))
        return self._written[-1]

    def prune(self) -> None:
        """Delete the oldest of the traces written here, beyond the number to keep."""
        while 0 <= self._keep < len(self._written):
            if (oldest := self._written.pop(0)) not in self._written:
                oldest.unlink(missing_ok=True)
