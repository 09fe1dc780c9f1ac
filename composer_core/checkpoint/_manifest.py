"""The manifest, which says which run a folder holds and which files are that run's."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from composer_core.basics._messages import warn
from composer_core.checkpoint._file import CheckpointError
from composer_core.checkpoint._folder import Folder
from composer_core.checkpoint._naming import COUNTS, Naming

MANIFEST_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """One checkpoint. An ``end_only`` one is there for the code after its fit, and is never resumed from."""

    name: str
    clock: dict[str, float]
    fit: int | None = None
    shards: list[str] = field(default_factory=list)
    end_only: bool = False

    def is_ahead_of(self, clock: dict[str, Any]) -> bool:
        return not self.clock or any(self.clock.get(unit, 0) > clock.get(unit, math.inf) for unit in COUNTS)


@dataclass(frozen=True)
class Manifest:
    """A folder's run. ``checkpoints`` are its own, oldest first; ``outdated`` ones are pruned or a replaced run's."""

    run_name: str | None = None
    seed: int | None = None
    fits: list[dict[str, Any]] = field(default_factory=list)
    checkpoints: list[Entry] = field(default_factory=list)
    best: dict[str, Any] | None = None
    outdated: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        """Return a line for each key. With ``indent``, a run of many checkpoints would be slow to save."""
        fields = {"version": MANIFEST_VERSION, **vars(self)}
        lines = [f' "{key}": {json.dumps(value, default=vars)}' for key, value in fields.items()]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @property
    def resumable(self) -> list[str]:
        return [entry.name for entry in self.checkpoints if not entry.end_only]

    @property
    def names(self) -> list[str]:
        """The run's files."""
        return [*(entry.name for entry in self.checkpoints), *([self.best["name"]] if self.best else [])]

    def with_newest(self, entry: Entry) -> Manifest:
        checkpoints = [*(one for one in self.checkpoints if one.name != entry.name), entry]
        return replace(self, checkpoints=checkpoints, outdated=[name for name in self.outdated if name != entry.name])

    def gone_back_to(self, entry: Entry) -> Manifest:
        """Return it with ``entry`` as the newest. Those that were after it are the last resort, and the first to go."""
        names = [one.name for one in self.checkpoints]
        if entry.name not in names:
            return self.with_newest(entry)
        at = names.index(entry.name)
        later = [one for one in self.checkpoints[at + 1 :] if not one.end_only]
        ends = [one for one in self.checkpoints[at + 1 :] if one.end_only]
        return replace(self, checkpoints=[*later, *self.checkpoints[:at], entry, *ends])

    def ends_before(self, fit: int) -> dict[int, Entry]:
        """Return the last checkpoint of each earlier fit."""
        return {entry.fit: entry for entry in self.checkpoints if entry.fit is not None and entry.fit < fit}

    def without(self, names: Collection[str]) -> Manifest:
        checkpoints = [entry for entry in self.checkpoints if entry.name not in names]
        best = None if self.best and self.best["name"] in names else self.best
        outdated = [name for name in self.outdated if name not in names]
        return replace(self, checkpoints=checkpoints, best=best, outdated=outdated)

    def disowning(self, names: Collection[str]) -> Manifest:
        rest = self.without(names)
        return replace(rest, outdated=[*rest.outdated, *names])


def read_manifest(folder: Folder, name: str) -> Manifest | None:
    """Return what the file says, or ``None`` if it is gone or damaged."""
    try:
        with folder.fetch(name) as path:
            fields = json.loads(path.read_bytes())
        if (version := fields["version"]) > MANIFEST_VERSION:
            raise CheckpointError(
                f"{folder.location(name)} has version {version}, and this release reads up to {MANIFEST_VERSION}. "
                "Upgrade composer-core."
            )
        checkpoints = [Entry(**entry) for entry in fields["checkpoints"]]
        best = fields["best"] and {"name": fields["best"]["name"], **fields["best"]}
        fits = [dict(fit) for fit in fields["fits"]]
        return Manifest(fields["run_name"], fields["seed"], fits, checkpoints, best, list(fields["outdated"]))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError, KeyError):
        warn(f"{folder.location(name)} is damaged, so it is built again from the names of the checkpoints.")
        return None


def survey(folder: Folder, naming: Naming, files: Collection[str], written: Manifest | None) -> Manifest:
    """Return the manifest as the files now stand, with those that it lacks: release 1's, or ones copied in."""
    manifest, present = written or Manifest(), set(files)
    if manifest.resumable and not present.intersection(manifest.resumable):  # removed, to start again
        manifest = Manifest(outdated=manifest.disowning(manifest.names).outdated)
    manifest = manifest.without({*manifest.names, *manifest.outdated} - present)
    if manifest.best and not naming.fitting(naming.best_filename, [manifest.best["name"]]):  # another saver's
        manifest = replace(manifest, best=None)
    known = {*manifest.names, *manifest.outdated}
    unlisted = [name for name in files if name not in known]
    found = [Entry(name, clock) for name, clock in naming.fitting(naming.filename, unlisted).items()]
    listed = manifest.checkpoints
    later = [entry for entry in found if listed and entry.clock and entry.is_ahead_of(listed[-1].clock)]
    manifest = replace(manifest, checkpoints=[*(entry for entry in found if entry not in later), *listed, *later])
    if bests := list(naming.fitting(naming.best_filename, unlisted)):
        manifest = replace(manifest, best=manifest.best or {"name": bests[-1]})
    latest = folder.resolve(naming.latest) if naming.latest and manifest.checkpoints else None
    for entry in manifest.checkpoints:
        if entry.name == latest:  # the link moves before the manifest does, and the user may have moved it back
            return manifest.with_newest(entry) if listed and entry in found else manifest.gone_back_to(entry)
    return manifest
