"""Finding text files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from composer_core import dist

Root = str | os.PathLike[str]


def existing(root: Root, layout: str) -> Path:
    """Return ``root`` as a path, or say what should have been there."""
    path = Path(root).expanduser()
    if not os.fspath(root) or not path.exists():
        raise FileNotFoundError(f"There is nothing at {os.fspath(root)!r}. Set root to {layout}.")
    return path


def is_training(split: str) -> bool:
    """Whether ``split`` names the training data, as opposed to the held-out data."""
    if split not in ("train", "test", "val", "validation"):
        raise ValueError(f"split is 'train', or 'test' (also 'val' or 'validation'), not {split!r}.")
    return split == "train"


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Return the paths in order, without the links to a file that is among them anyway."""
    paths = list(paths)
    chosen: dict[Path, Path] = {}
    for path in sorted(paths, key=Path.is_symlink):
        chosen.setdefault(path.resolve(), path)
    kept = set(chosen.values())
    if links := [path for path in paths if path not in kept]:
        warn(f"Links such as {links[0]} are left out, since they lead to a file that is read anyway.")
    return [path for path in paths if path in kept]


def not_all_empty(files: list[Path]) -> list[Path]:
    """Return the files, and name an empty one, which is what a failed download leaves: in an error if all are."""
    if empty := [path for path in files if path.is_file() and not path.stat().st_size]:
        others = f", as are {len(empty) - 1} more" if len(empty) > 1 else ""
        if len(empty) == len(files):
            raise ValueError(f"{empty[0]} is empty{others}, so there are 0 tokens. Fetch or write it again.")
        warn(f"{empty[0]} is empty{others}. Fetch or write it again, or remove it.")
    return files


def warn(message: str) -> None:
    """Warn, on rank 0 only."""
    if dist.get_global_rank() == 0:
        warnings.warn(message, stacklevel=2)
