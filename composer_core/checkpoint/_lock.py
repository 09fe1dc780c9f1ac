"""One live job for each run. The system holds the lock, so it ends with the process, however that ends."""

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
from composer_core.checkpoint._file import CheckpointError

_TAKEN = (errno.EAGAIN, errno.EACCES, errno.EDEADLK)


class Lock:
    """A saver's hold on a lock file. In one process it passes from a Trainer that is not fitting to the next.

    Attributes:
        is_busy: Whether its Trainer is inside ``fit``.
    """

    _files: ClassVar[dict[Path, tuple[int, list[Lock]]]] = {}  # each with its descriptor and its holders
    _guard: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, path: Path, folder: str) -> None:
        self._path, self._folder = Path(os.path.realpath(path)), folder
        self._owner = 0
        self.is_busy = False

    @property
    def is_held(self) -> bool:
        return self._path in self._files and self in self._files[self._path][1]

    def acquire(self, owner: object) -> None:
        """Take the lock at once or raise. The savers of one ``owner`` share it."""
        with self._guard:
            self._owner = id(owner)
            descriptor, holders = self._files.get(self._path) or (self._open(), [])
            if any(one.is_busy and one._owner != self._owner for one in holders):
                raise self._refusal("another Trainer of this process")
            self._files[self._path] = descriptor, [self, *(one for one in holders if one._owner == self._owner)]

    def release(self) -> None:
        with self._guard:
            self.is_busy = False
            if not self.is_held:
                return
            descriptor, holders = self._files[self._path]
            holders.remove(self)
            if not holders:
                del self._files[self._path]
                with contextlib.suppress(OSError):
                    self._path.unlink()
                os.close(descriptor)

    def _open(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
            if not self._lock(descriptor):
                holder = "another process"
                with contextlib.suppress(OSError):
                    holder = os.read(descriptor, 200).decode(errors="replace") or holder
                os.close(descriptor)
                raise self._refusal(holder)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    break
            os.close(descriptor)  # its last holder has just removed it
        with contextlib.suppress(OSError):  # a full disk is for the save to report
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        return descriptor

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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Lock._forget)
