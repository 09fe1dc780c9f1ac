"""One live job for each run. The system holds the lock, so it ends with the process, however that ends.

``filelock`` would not do: it leaves its file in the folder, and does not say who holds it or hand it on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
import threading
from pathlib import Path
from typing import ClassVar

from composer_core.basics._messages import warn
from composer_core.basics._processes import ancestors
from composer_core.checkpoint._file import CheckpointError

_TAKEN = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


class Lock:
    """A saver's hold on a lock file.

    A Trainer that is not fitting gives way to the next one of its process, or of a process that it started.
    """

    _files: ClassVar[dict[Path, tuple[int, list[Lock]]]] = {}  # each with its descriptor and its holders
    _guard: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, path: Path, folder: str) -> None:
        self._path, self._folder = Path(os.path.realpath(path)), folder
        self._owner = 0
        self._is_busy = False

    @property
    def is_held(self) -> bool:
        descriptor, holders = self._files.get(self._path, (-1, []))
        return self in holders and self._is_in_place(descriptor)

    def acquire(self, owner: object) -> None:
        """Take the lock at once or raise. The savers of one ``owner`` share it."""
        with self._guard:
            self._owner = id(owner)
            if self._path in self._files and not self._is_in_place(self._files[self._path][0]):
                os.close(self._files.pop(self._path)[0])
            descriptor, holders = self._files.get(self._path) or (self._open(), [])
            if any(one._is_busy and one._owner != self._owner for one in holders):
                raise self._refusal("another Trainer of this process")
            self._files[self._path] = descriptor, [self, *(one for one in holders if one._owner == self._owner)]

    def set_busy(self, is_busy: bool) -> None:
        """Say whether its Trainer is inside ``fit``."""
        with self._guard:
            self._is_busy = is_busy
            if self.is_held:
                _sign(self._files[self._path][0], is_busy)

    def release(self) -> None:
        with self._guard:
            self._is_busy = False
            descriptor, holders = self._files.get(self._path, (-1, []))
            if self not in holders:
                return
            holders.remove(self)
            if not holders:
                del self._files[self._path]
                self._remove(descriptor)
                os.close(descriptor)

    def _is_in_place(self, descriptor: int) -> bool:
        """The file may have been removed since it was opened: with its folder, by its last holder or by a child."""
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), self._path.stat())
        return False

    def _remove(self, descriptor: int) -> bool:
        with contextlib.suppress(OSError):
            if self._is_in_place(descriptor):
                self._path.unlink()
            return True
        return False

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
            with contextlib.ExitStack() as unless_taken:
                unless_taken.callback(os.close, descriptor)
                if not self._lock(descriptor):
                    self._displace_an_idle_parent(descriptor)
                elif self._is_in_place(descriptor):
                    _sign(descriptor, is_busy=True)
                    unless_taken.pop_all()
                    return descriptor

    def _displace_an_idle_parent(self, descriptor: int) -> None:
        """Remove the file that it holds, or raise if the holder is anyone else."""
        holder = "another process"
        with contextlib.suppress(OSError):
            holder = os.read(descriptor, 400).decode(errors="replace") or holder
        if not (holder in [_signature(one, is_busy=False) for one in ancestors()] and self._remove(descriptor)):
            raise self._refusal(holder)

    def _lock(self, descriptor: int) -> bool:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _TAKEN:
                return False
            warn(f"{self._folder} cannot be locked ({error.strerror}). Take care to start only one job in it.")
        return True

    def _refusal(self, holder: str) -> CheckpointError:
        return CheckpointError(
            f"{self._folder} is in use by {holder}. Two jobs in one folder would delete each other's checkpoints: end "
            "that one or close its Trainer, or choose another save_folder."
        )

    @classmethod
    def _forget(cls) -> None:
        """A forked worker would keep the lock after the run was killed."""
        for descriptor, _ in cls._files.values():
            os.close(descriptor)
        cls._files, cls._guard = {}, threading.RLock()


def _signature(process: int, is_busy: bool) -> str:
    return f"process {process} on {socket.gethostname()}{'' if is_busy else ', whose Trainer is open but not fitting'}"


def _sign(descriptor: int, is_busy: bool) -> None:
    with contextlib.suppress(OSError):  # a full disk is for the save to report
        os.lseek(descriptor, 0, os.SEEK_SET)
        os.ftruncate(descriptor, os.write(descriptor, _signature(os.getpid(), is_busy).encode()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Lock._forget)
