"""One saver's folder, with its manifest and its lock. All ranks know the manifest, and rank 0 touches the files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer_core.checkpoint._file import DamagedCheckpointError
from composer_core.checkpoint._folder import Folder, LocalFolder
from composer_core.checkpoint._lock import Lock
from composer_core.checkpoint._manifest import Entry, Manifest, read_manifest, survey
from composer_core.checkpoint._naming import COUNTS, Naming
from composer_core.checkpoint._patience import on_rank_zero
from composer_core.checkpoint._reading import read_from, read_last_good
from composer_core.checkpoint._shards import owner_of, shard_names
from composer_core.checkpoint._writing import explaining_failure
from composer_core.engine.state import State

_ATTEMPTS = 5


def fit_of(contents: dict[str, Any]) -> int:
    """Return which of the script's fits wrote a checkpoint, from 0, or -1 if it does not say."""
    return len(contents.get("state", {}).get("fits", {}).get("starts", ())) - 1


def entry_for(name: str, contents: dict[str, Any], clock: dict[str, Any], fit: int) -> Entry:
    """Return the manifest's line for a checkpoint."""
    return Entry(name, {unit: clock[unit] for unit in COUNTS if unit in clock}, fit, shard_names(contents, name))


class RunFolder:
    """A folder, and what is known of the run in it.

    Attributes:
        written: The manifest as it is in the folder, if there is one.
        spared: The files that were there before a run that did not resume. It never prunes those.
    """

    def __init__(self, folder: Folder, naming: Naming) -> None:
        self.folder, self.naming = folder, naming
        self.manifest = Manifest()
        self.written: Manifest | None = None
        self.spared: set[str] = set()
        self.has_shards = self.is_surveyed = False
        self.resumed: Entry | None = None
        self.lock = Lock(_lock_path(folder, naming), folder.location("").rstrip("/"))

    def _survey(self) -> tuple[list[str], Manifest | None, Manifest]:
        files, name = self.folder.names(), self.naming.manifest
        written = read_manifest(self.folder, name) if name in files else None
        return files, written, survey(self.folder, self.naming, files, written)

    def look(self) -> list[str]:
        """Read the manifest, and return the folder's files."""
        files, self.written, self.manifest = on_rank_zero(self._survey)
        if self.resumed is not None and self.resumed.name in self.manifest.resumable:
            self.manifest = self.manifest.gone_back_to(self.resumed)
        self.has_shards, self.is_surveyed = any(map(owner_of, files)), True
        return files

    def take(self, state: State) -> bool:
        """Hold the folder, and return whether it was free until now, so that others may have changed it."""

        def acquire() -> bool:
            was_free = not self.lock.is_held
            try:
                if was_free:
                    self.lock.acquire(state)
            except OSError:
                self.folder.prepare()  # it says better what is wrong
                raise
            self.folder.prepare()
            return was_free

        return on_rank_zero(acquire)

    def last_good(self) -> tuple[str, dict[str, Any]] | None:
        """Return the location and the contents of the run's newest good checkpoint, if it has any."""
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):  # reading needs no lock, so a live run may have pruned it
                return self._last_good()
        return self._last_good()

    def _last_good(self) -> tuple[str, dict[str, Any]] | None:
        files = self.look()

        def read() -> tuple[str, dict[str, Any]] | None:
            names = self.manifest.resumable[::-1]
            if self.written is None and self.naming.latest:  # the link may be a copy, or from another template
                latest = self.folder.resolve(self.naming.latest)
                names = [latest, *names] if latest in files and latest not in names else names
            return read_last_good(self.folder, names)

        if (found := on_rank_zero(read)) is None:
            return None
        name, contents = found
        if name in (names := self.manifest.resumable):
            self.resumed = entry_for(name, contents, contents.get("state", {}).get("timestamp", {}), fit_of(contents))
            self.manifest = self.manifest.without(names[names.index(name) + 1 :]).gone_back_to(self.resumed)
        return self.folder.location(name), contents

    def end_of(self, fit: int, batch: int) -> dict[str, Any] | None:
        """Return the checkpoint with which a fit ended, at ``batch``, if it is still there."""

        def read() -> dict[str, Any] | None:
            for entry in reversed(self.manifest.checkpoints):
                if entry.fit in (fit, None) and entry.clock.get("batch", batch) == batch:
                    contents = self.read(entry.name)
                    if fit_of(contents) == fit and contents["state"].get("timestamp", {}).get("batch") == batch:
                        return contents
            return None

        return on_rank_zero(read)

    def read(self, name: str) -> dict[str, Any]:
        """Return a checkpoint that the run can do without, or nothing. Rank 0 calls this."""
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
            return read_from(self.folder, name)
        return {}

    def own(self) -> list[str]:
        """Return the checkpoints that this run may prune, oldest first."""
        return [name for name in self.manifest.resumable if name not in self.spared]

    def surplus(self, manifest: Manifest, keep: int, fit: int, keeps_ends: bool) -> list[str]:
        """Return what is to go, once ``manifest``'s newest checkpoint is stored."""
        ends = {entry.name for entry in manifest.ends_before(fit).values()} if keeps_ends else set()
        outdated = self.naming.fitting(self.naming.filename, manifest.outdated)
        names = [name for name in (*outdated, *manifest.resumable) if name not in self.spared]
        passed = [entry.name for entry in manifest.checkpoints if entry.end_only and entry.name not in self.spared]
        return [name for name in (*(names[:-keep] if keep > 0 else ()), *passed) if name not in ends]

    def described(self, manifest: Manifest, state: State) -> Manifest:
        """Return a manifest with the run's name and fits as they stand."""
        return replace(manifest, run_name=state.run_name, seed=state.seed, fits=state._progress.fits())

    def write(self, manifest: Manifest) -> None:
        """Store a manifest. Rank 0 calls this."""
        with explaining_failure(self.folder, self.naming.manifest):
            self.folder.store_bytes(self.naming.manifest, manifest.to_json().encode())

    def copy(self, name: str, new_name: str) -> None:
        """Store a file again under another name. Rank 0 calls this."""

        def write(target: Path) -> None:
            shutil.copyfile(source, target)
            with target.open("r+b") as file:
                os.fsync(file.fileno())

        folder = self.folder
        with explaining_failure(folder, new_name), contextlib.suppress(FileNotFoundError), folder.fetch(name) as source:
            folder.store(new_name, write)

    def everything(self) -> list[str]:
        """Return the files of every run that this saver's names fit, with the manifest last. It needs no other rank."""
        files, _, manifest = self._survey()
        templates = filter(None, (self.naming.filename, self.naming.latest_filename, self.naming.best_filename))
        stems = {name: (owner_of(name) or name).removesuffix(".damaged") for name in files}
        ours = {*manifest.names, *manifest.outdated}
        ours.update(name for template in templates for name in self.naming.fitting(template, stems.values()))
        found = [name for name in files if stems[name] in ours]
        return [*found, self.naming.manifest] if self.naming.manifest in files else found


def _lock_path(folder: Folder, naming: Naming) -> Path:
    """A remote store has no locks, so there only this machine's jobs see each other."""
    location = folder.location(naming.lock)
    if isinstance(folder, LocalFolder):
        return Path(location)
    owner = os.getpid() if location.startswith("memory://") else os.path.expanduser("~")  # each process has its own
    key = hashlib.sha256(f"{owner} {location}".encode(errors="replace")).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f".composer-{key}.lock")
