"""Image files: those that a table names, and those that cannot be read."""

from __future__ import annotations

import functools
import os
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from composer_data_vision.files import images_under, read_photo
from composer_finetune._tables import Table


class PhotoIndex:
    """Finds the images under a folder by any tail of their paths, with or without the extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, list[str]] = {}
        for path in images_under(folder):
            parts = PurePath(unicodedata.normalize("NFC", os.path.relpath(path, folder))).parts
            for tail in ("/".join(parts[first:]) for first in range(len(parts))):
                for key in (tail, os.path.splitext(tail)[0]):
                    self._paths.setdefault(key, []).append(path)

    def find(self, cell: str, split: str = "") -> str | None:
        """Return the file that a cell names. Of several, it is the one in a folder that is named after ``split``."""
        cell = cell.replace("\\", "/").removeprefix("./")
        if cell and os.path.isfile(direct := self._folder / cell):
            return str(direct)
        found = self._paths.get(cell, [])
        own = [path for path in found if split in os.path.relpath(os.path.dirname(path), self._folder).lower()]
        if len(found) > 1 and len(own) != 1:
            raise ValueError(
                f"{cell!r} could be {found[0]} or {found[1]}. Give the table the paths from {self._folder}."
            )
        return next(iter(own or found), None)

    def columns_of(self, table: Table) -> list[str]:
        """Return the columns of which most cells name an image, and few the same one."""
        some = {name: cells[:: max(len(cells) // 100, 1)] for name, cells in table.items()}
        return [name for name, cells in some.items() if sum(map(self._knows, set(cells))) > len(cells) / 2]

    def _knows(self, cell: str) -> bool:
        return cell.replace("\\", "/").removeprefix("./") in self._paths or os.path.isfile(self._folder / cell)


def are_readable(paths: Sequence[str]) -> list[bool]:
    """Decode each file, since one that is cut short has a sound header."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_is_readable, paths))


def _is_readable(path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return _decodes(path, status.st_size, status.st_mtime_ns)


@functools.cache
def _decodes(path: str, *version: int) -> bool:
    try:
        read_photo(path)
    except ValueError:
        return False
    return True
