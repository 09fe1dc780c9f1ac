"""Listing folders, so that links lead to nothing twice."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from composer_data_vision._checks import warn

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "Thumbs.db", "desktop.ini")


def is_stray(name: str) -> bool:
    """Whether a file or folder is the litter of an operating system or an editor, such as ``._photo.jpg``."""
    return name.startswith(".") or name in _LITTER


def subfolders(folder: Path) -> list[Path]:
    """Return the folders in ``folder``, without links that lead back to it or above it."""
    inner = (path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))
    return sorted((path for path in inner if not (path.is_symlink() and _leads_back(path))), key=str)


def files_under(folder: Path, elsewhere: Collection[str] = ()) -> list[str]:
    """Return the path of each file at any depth, in an order that is the same on every machine.

    A link is not followed to a folder that is read anyway: here, or as one of the real paths ``elsewhere``.
    """
    skipped: list[str] = []
    listed = sorted(_walk(folder, elsewhere, skipped), key=lambda pair: Path(pair[0]).parts)
    if skipped:
        warn(f"Links such as {skipped[0]} are not followed, since they lead back or to a folder that is read anyway.")
    return [os.path.join(parent, name) for parent, names in listed for name in sorted(names)]


def names_under(folder: Path) -> Iterator[str]:
    """Yield the name of each file at any depth, reading no further than is asked."""
    return (name for _, names in _walk(folder, (), []) for name in names)


def each_once(paths: Iterable[Path]) -> list[Path]:
    """Return the paths in order, without those that lead through a link to another of them."""
    paths = list(paths)
    chosen: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: (path.is_symlink() or path.parent.is_symlink(), len(path.parts))):
        chosen.setdefault(path.resolve(), path)
    kept = set(chosen.values())
    if links := [path for path in paths if path not in kept]:
        warn(f"Paths such as {links[0]} are left out, since a link leads them to something that is read anyway.")
    return [path for path in paths if path in kept]


def _walk(folder: Path, elsewhere: Collection[str], skipped: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Links wait until the real folders are done, so that a file keeps its own path."""
    seen, tops = set[str](), [str(folder)]
    for top in tops:
        for parent, folders, files in os.walk(top):
            real = Path(parent).resolve()
            is_link = parent == top != tops[0]
            is_foreign = is_link and (_leads_back(Path(top)) or _is_inside(real, elsewhere))
            if is_foreign or str(real) in seen:
                skipped.append(parent)
                folders.clear()
                continue
            seen.add(str(real))
            folders[:] = sorted(name for name in folders if not is_stray(name))
            tops += filter(os.path.islink, (os.path.join(parent, name) for name in folders))
            yield parent, [name for name in files if not is_stray(name)]


def _leads_back(link: Path) -> bool:
    target = link.resolve()
    return any(above.resolve().is_relative_to(target) for above in link.absolute().parents)


def _is_inside(real: Path, folders: Collection[str]) -> bool:
    return any(str(one) in folders for one in (real, *real.parents))
