"""What a log of lines holds beyond the checkpoint that was loaded."""

import re
from collections.abc import Iterable

import numpy as np

_TIME = re.compile(rb'^(\{"time": ")?\S+Z')


class Tail:
    """The lines after the checkpoint. They stay until training replaces them, and until then are not written again.

    It is false if there are none, and then keeps nothing.

    Args:
        lines: The lines, at once or in blocks of whole lines. Eight bytes are kept of each.
    """

    def __init__(self, lines: bytes | Iterable[bytes] = b"") -> None:
        blocks = [lines] if isinstance(lines, bytes) else lines
        self._held = np.fromiter((_key(line) for block in blocks for line in block.splitlines(keepends=True)), np.int64)
        self._own: dict[bytes, None] = {}

    def __bool__(self) -> bool:
        return bool(self._held.size)

    def add(self, lines: bytes) -> bytes:
        """Note lines that this process logs, and return those that the log lacks."""
        if not self:
            return lines
        each = lines.splitlines(keepends=True)
        self._own.update(dict.fromkeys(each))
        return b"".join(line for line in each if _key(line) not in self._held)

    def own(self) -> bytes:
        """Return every line that was added. They belong in the log again once it is cut back."""
        return b"".join(self._own)

    def others(self, lines: bytes) -> bytes:
        """Return those of these lines that another process wrote."""
        return b"".join(line for line in lines.splitlines(keepends=True) if line not in self._own)


def _key(line: bytes) -> int:
    return hash(_TIME.sub(b"", line))
