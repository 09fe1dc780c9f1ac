"""A process and the ones that started it."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def ancestors() -> list[int]:
    """Return the id of this process's parent and, on Linux, those of the processes above it."""
    found = [os.getppid()]
    with contextlib.suppress(OSError):
        while found[-1] > 1:
            found.append(int(Path(f"/proc/{found[-1]}/stat").read_bytes().rpartition(b")")[2].split()[1]))
    return found
