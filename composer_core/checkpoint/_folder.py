"""Where checkpoints are kept."""

from __future__ import annotations

import abc
import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from composer_core.basics.file_helpers import is_url, without_passwords, written_whole
from composer_core.basics.hooks import call_hook

SHARDS = ".shards"
_PARTIAL = ".partial"


class Folder(abc.ABC):
    """A folder of checkpoints. Names are relative to it, with forward slashes. The ``open_folder`` hook adds kinds.

    A remote folder may do its work in the background, but in the order that it was asked for, and it must not link or
    remove anything after a store that failed.
    """

    @abc.abstractmethod
    def location(self, name: str) -> str:
        """Return the path or URL of a file."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Return the whole files in this folder and below, oldest first."""

    @abc.abstractmethod
    def fetch(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Give a local path to read a file from, for a block, or raise ``FileNotFoundError``."""

    @abc.abstractmethod
    def store(self, name: str, write: Callable[[Path], None]) -> None:
        """Call ``write`` with a local path, and make what it wrote appear under ``name``, whole or not at all."""

    @abc.abstractmethod
    def link(self, alias: str, name: str) -> None:
        """Make ``alias`` stand for a file."""

    @abc.abstractmethod
    def resolve(self, alias: str) -> str:
        """Return the name that ``alias`` stands for, or ``alias`` itself if it is not a link."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Give a file another name."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it exists."""

    def store_bytes(self, name: str, contents: bytes) -> None:
        """Store a small record that is replaced often, such as the manifest, whole or not at all."""

        def write(path: Path) -> None:
            with path.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())

        self.store(name, write)

    def prepare(self) -> None:
        """Before training, check that files can be stored, and clear away what a killed save left."""

    def flush(self) -> None:
        """Wait until everything asked for is done, or raise what kept it from being done."""


class LocalFolder(Folder):
    """A folder on a file system."""

    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser()

    def location(self, name: str) -> str:
        return str(self._root / name)

    def names(self) -> list[str]:
        times = {}
        for path in self._root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):  # a live run may be pruning
                if path.is_file() and not path.name.endswith(_PARTIAL):
                    times[path.relative_to(self._root).as_posix()] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__)

    @contextlib.contextmanager
    def fetch(self, name: str) -> Iterator[Path]:
        if not (self._root / name).is_file():
            raise FileNotFoundError(self.location(name))
        yield self._root / name

    def store(self, name: str, write: Callable[[Path], None]) -> None:
        with written_whole(self._root / name) as partial:
            write(partial)

    def link(self, alias: str, name: str) -> None:
        def point(path: Path) -> None:
            try:
                path.symlink_to(os.path.relpath(self._root / name, path.parent))
            except OSError:  # a file system without links
                shutil.copyfile(self._root / name, path)

        self.store(alias, point)

    def resolve(self, alias: str) -> str:
        path = self._root / alias
        return Path(os.path.relpath(path.resolve(), self._root.resolve())).as_posix() if path.is_symlink() else alias

    def rename(self, name: str, new_name: str) -> None:
        (self._root / name).replace(self._root / new_name)

    def remove(self, name: str) -> None:
        path = self._root / name
        path.unlink(missing_ok=True)
        if path.parent.suffix == SHARDS:
            with contextlib.suppress(OSError):  # until its last file has gone
                path.parent.rmdir()

    def prepare(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        if not os.access(self._root, os.W_OK):
            raise PermissionError(f"Cannot write checkpoints to {self._root}. Choose another save_folder.")
        for leftover in self._root.glob(f".*{_PARTIAL}"):
            leftover.unlink(missing_ok=True)


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Return the folder at a path or URL."""
    if not is_url(location):
        return LocalFolder(str(location))
    folder: Folder | None = call_hook("open_folder", url=str(location))
    if folder is None:
        raise ValueError(
            f"No plugin opens {without_passwords(location)}. Install composer-remote, or use a local path."
        )
    return folder


def open_parent(location: str) -> tuple[Folder, str]:
    """Return the folder of a file's path or URL, and the file's name in it."""
    parent, name = location.rsplit("/", 1) if is_url(location) else os.path.split(location)
    return open_folder(parent), name
