"""Reading a checkpoint by its location, or the last good one in a folder."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from composer_core.basics.hooks import call_hook
from composer_core.checkpoint._file import DamagedCheckpointError, ForeignCheckpointError, read_file
from composer_core.checkpoint._folder import Folder, open_parent
from composer_core.checkpoint._shards import laid_out, verify_shards


def read_checkpoint(location: str | os.PathLike[str], *, allow_foreign: bool = False) -> dict[str, Any]:
    """Verify and return the checkpoint at a path or URL. Its weights are under ``["state"]["model"]``.

    With ``allow_foreign``, a plugin may read the weights from another library's checkpoint.
    """
    contents = open_checkpoint(location, allow_foreign=allow_foreign)
    if (shards := contents.pop("shards", None)) is not None:
        contents["state"] = laid_out(contents["state"], shards)
    return contents


def open_checkpoint(location: str | os.PathLike[str], *, allow_foreign: bool = False) -> dict[str, Any]:
    """Verify and return a checkpoint, leaving any shards on disk so that each rank can read only its own part."""
    folder, name = open_parent(str(location))
    try:
        return read_from(folder, folder.resolve(name), allow_foreign)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no checkpoint file at {folder.location(name)}. Check the path.") from None


def read_from(folder: Folder, name: str, allow_foreign: bool = False) -> dict[str, Any]:
    """Return one checkpoint of a folder."""
    with folder.fetch(name) as path:
        try:
            contents = read_file(path, folder.location(name))
        except ForeignCheckpointError:
            weights = call_hook("read_foreign_checkpoint", path=path) if allow_foreign else None
            if weights is None:
                raise
            return {"state": {"model": weights}}
    verify_shards(contents, folder, name)
    return contents


def read_last_good(folder: Folder, newest_first: Sequence[str]) -> tuple[str, dict[str, Any]] | None:
    """Return the first whole checkpoint with its name, and set the damaged ones before it aside."""
    for index, name in enumerate(newest_first):
        try:
            contents = read_from(folder, name)
        except DamagedCheckpointError:
            continue
        for damaged in newest_first[:index]:
            folder.rename(damaged, f"{damaged}.damaged")
            warnings.warn(
                f"{folder.location(damaged)} is damaged and was renamed to end in .damaged. Resuming from {name}.",
                stacklevel=2,
            )
        return name, contents
    if newest_first:  # they stay in place, or the next restart would quietly begin again from nothing
        raise DamagedCheckpointError(
            f"Cannot resume, because every checkpoint is damaged: {', '.join(map(folder.location, newest_first))}. "
            "Restore one from a backup, or remove them to start again."
        )
    return None
