"""The callback that writes checkpoints."""

from __future__ import annotations

import functools
import itertools
import os
import re
import string
from collections.abc import Callable
from typing import Any

from composer_core.basics import dist
from composer_core.basics._messages import warn
from composer_core.basics._plain import KeyFilter, drop_keys
from composer_core.basics.file_helpers import format_name, is_url, template_fields
from composer_core.basics.time import Timestamp
from composer_core.checkpoint._best import BestScore
from composer_core.checkpoint._file import CheckpointError
from composer_core.checkpoint._folder import Folder, LocalFolder, open_folder, open_parent
from composer_core.checkpoint._pending import PendingWrites
from composer_core.checkpoint._reading import read_last_good
from composer_core.checkpoint._shards import owner_of, shard_names
from composer_core.checkpoint._writing import commit, remove_shards, snapshot, store_shards
from composer_core.engine._claims import claims_on
from composer_core.engine.callback import Callback
from composer_core.engine.event import Event
from composer_core.engine.interval import Interval, IntervalLike
from composer_core.engine.logger import Logger
from composer_core.engine.state import State

_CLOCK_ORDER = ("batch", "sample", "token", "epoch", "batch_in_epoch", "total_wct")


class CheckpointSaver(Callback):
    """Writes a checkpoint at an interval, when a fit ends, and on SIGTERM or Ctrl-C. Rank 0 writes for all.

    Args:
        folder: A path or URL. Like the file names, it is a template of ``file_helpers.format_name``.
        filename: The name of each checkpoint.
        latest_filename: A link to the newest one, or ``None``.
        save_interval: How often to save, in any unit, or a function ``(state, event) -> bool``.
        overwrite: Allow replacing checkpoints that are already in the folder.
        num_checkpoints_to_keep: Delete all but this many of the run's newest, or keep all with -1. A URL has no
            local copies, and there 0 keeps all too.
        weights_only: Save only what is needed to use the model, which is not enough to resume.
        ignore_keys: Patterns of what to leave out, such as ``state/optimizers``.
        best_metric: Also keep the checkpoint whose evaluation scored best in this metric: ``<name>``, or with several
            evaluators ``<label>/<name>``.
        best_mode: ``'max'`` or ``'min'``. Defaults to what the metric says is better.
        best_filename: The name of that checkpoint.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "{run_name}/checkpoints",
        filename: str = "ep{epoch}-ba{batch}-rank{rank}.pt",
        latest_filename: str | None = "latest-rank{rank}.pt",
        save_interval: IntervalLike = "1ep",
        overwrite: bool = False,
        num_checkpoints_to_keep: int = -1,
        weights_only: bool = False,
        ignore_keys: KeyFilter = None,
        *,
        best_metric: str | None = None,
        best_mode: str | None = None,
        best_filename: str = "best-rank{rank}.pt",
    ) -> None:
        if num_checkpoints_to_keep < -1 or (num_checkpoints_to_keep == 0 and not is_url(folder)):
            raise ValueError(
                f"Cannot keep {num_checkpoints_to_keep} checkpoints. Keep at least 1, or all with -1. To keep none on "
                "this machine, save to a URL."
            )
        format_name(folder, "run")
        for template in (filename, latest_filename or "", best_filename):
            format_name(template, "run", Timestamp())
        self.folder, self.filename, self.latest_filename = str(folder), str(filename), latest_filename
        self.overwrite, self.weights_only = overwrite, weights_only
        self._interval = Interval(save_interval)
        self._keep, self._ignore_keys = num_checkpoints_to_keep, ignore_keys
        self._best, self._best_filename = BestScore(best_metric, best_mode), best_filename
        self._folder: Folder | None = None
        self._names: list[str] = []  # the run's checkpoints, oldest first
        self._saved_at: int | None = None
        self._writes = PendingWrites()
        self._names_before_writes: list[str] | None = None  # set while some may be pending
        self._continues = self._has_shards = self._is_standalone = False

    @property
    def saved_checkpoints(self) -> list[str]:
        """The paths or URLs of the run's checkpoints that are kept, oldest first."""
        return [self._folder.location(name) for name in self._names] if self._folder else []

    def _open(self, run_name: str) -> Folder:
        if self._folder is None:
            self._folder = open_folder(dist.from_rank_zero(lambda: format_name(self.folder, run_name)))
        return self._folder

    def _existing(self, files: list[str], run_name: str) -> dict[str, dict[str, float]]:
        """Return the files that fit the name's template, oldest first, with the clock's fields in their names."""
        pattern, found = _pattern(self.filename, run_name), {}
        for name in files:
            if match := pattern.fullmatch(name):
                found[name] = {field: float(value) for field, value in match.groupdict().items()}
        return dict(sorted(found.items(), key=lambda item: [item[1].get(field, 0) for field in _CLOCK_ORDER]))

    def _last_good(self, run_name: str) -> dict[str, Any] | None:
        """Return the contents of the folder's newest good checkpoint, if it has any."""
        folder = self._open(run_name)

        def read() -> dict[str, Any] | None:
            files = folder.names()
            names = list(self._existing(files, run_name))[::-1]
            latest = folder.resolve(format_name(self.latest_filename or self.filename, run_name, Timestamp()))
            if self.latest_filename and latest in files:
                at = names.index(latest) if latest in names else 0  # any further were left by a replaced run or a reset
                names = list(dict.fromkeys([latest, *names[at:], *names[:at]]))
            return read_last_good(folder, names)

        return dist.from_rank_zero(read)

    def after_load(self, state: State, logger: Logger) -> None:
        """Take the folder's checkpoints for a resumed run's own, and forget a best score whose file is elsewhere."""
        if not self._continues and self._best.score is None:
            return
        files = dist.from_rank_zero(self._open(state.run_name).names)
        if not dist.from_rank_zero(lambda: any(map(_pattern(self._best_filename, state.run_name).fullmatch, files))):
            self._best.score = None
        if self._continues:
            clocks = dist.from_rank_zero(lambda: self._existing(files, state.run_name))
            self._names = sorted(clocks, key=lambda name: not _is_ahead(clocks[name], state))  # those go first
            self._has_shards = any(map(owner_of, files))

    def fit_start(self, state: State, logger: Logger) -> None:
        """Raise now whatever would make a later save fail."""
        self._interval.check(state)
        self._best.check(state)
        snapshot(state, self.weights_only)
        folder = self._open(state.run_name)
        dist.from_rank_zero(lambda: self._check_folder(folder, state))
        if self._saved_at != int(state.timestamp.batch):
            self._saved_at = None
        self._is_standalone = False

    def _check_folder(self, folder: Folder, state: State) -> None:
        folder.prepare()
        if self.overwrite or self._continues:
            return
        for name, clock in self._existing(folder.names(), state.run_name).items():
            if _is_ahead(clock, state) or (not clock and name not in self._names):
                raise FileExistsError(
                    f"{folder.location(name)} exists and this run could replace it. Pass autoresume=True to continue "
                    "its run, save_overwrite=True to replace it, or another save_folder."
                )

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        """Pass over the scores of ``Trainer.eval``, which may be of other data."""
        self._is_standalone = True

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        """Heed the scores again."""
        self._is_standalone = False

    def eval_end(self, state: State, logger: Logger) -> None:
        """Note whether the score is the best so far."""
        if not self._is_standalone:
            self._best.observe(state)

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        """Save if it is time."""
        self._save_if(self._interval.due(state, Event.BATCH_CHECKPOINT), state, logger)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        """Save if it is time."""
        self._save_if(self._interval.due(state, Event.EPOCH_CHECKPOINT), state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        """Save whatever is not saved yet."""
        self.save(state, logger)

    def save(self, state: State, logger: Logger) -> None:
        """Save now, unless this batch is saved already, and wait until it is stored. Call it on every rank."""
        self._write(True, state, logger)
        self._finish_writes()
        dist.from_rank_zero(self._open(state.run_name).flush)

    def _finish_quietly(self) -> None:
        """Wait for writes and uploads while another error is on its way out. No other rank is involved."""
        try:
            self._writes.finish()
            if self._folder is not None:
                self._folder.flush()
        except (CheckpointError, OSError) as error:
            warn(str(error))

    def _save_if(self, due: bool, state: State, logger: Logger) -> None:
        if callable(self._interval.every):  # the clock is the same on all ranks; a function need not be
            due = any(dist.vote([due]))
        self._write(due, state, logger)

    def _finish_writes(self) -> None:
        if (names := self._names_before_writes) is None:
            return
        self._names_before_writes = None
        try:
            dist.from_rank_zero(self._writes.finish)
        except Exception:
            self._names, self._saved_at = names, None
            raise

    def _write(self, due: bool, state: State, logger: Logger) -> None:
        batch = int(state.timestamp.batch)
        is_best, due = self._best.take_improvement(batch), due and self._saved_at != batch
        if is_best or due or (self._writes.have_ended() and dist.get_world_size() == 1):  # other ranks cannot know
            self._finish_writes()
        if is_best:  # first, so that no checkpoint claims a best that was never written
            self._store(self._name(self._best_filename, state), state, logger)
        if not due:
            return
        name = self._name(self.filename, state)
        names = [*(other for other in self._names if other != name), name]
        kept = names[-self._keep :] if self._keep > 0 else names
        latest = format_name(self.latest_filename or self.filename, state.run_name, state.timestamp)
        before, self._saved_at = self._saved_at, batch
        try:
            self._store(name, state, logger, functools.partial(self._publish, name, latest, names[: -len(kept)]))
        except BaseException:
            self._saved_at = before
            raise
        self._names = kept

    def _name(self, template: str, state: State) -> str:
        return dist.from_rank_zero(lambda: format_name(template, state.run_name, state.timestamp))

    def _store(self, name: str, state: State, logger: Logger, publish: Callable[[Folder], None] | None = None) -> None:
        folder, contents = self._open(state.run_name), snapshot(state, self.weights_only)
        drop_keys(contents, self._ignore_keys)
        contents = store_shards(contents, state, folder, name)
        files = [*shard_names(contents, name), name]
        self._has_shards |= len(files) > 1

        def write(contents: dict[str, Any]) -> None:
            commit(contents, folder, name)
            if publish is not None:
                publish(folder)

        def upload() -> None:
            for file, destination in itertools.product(files, logger.destinations):
                if isinstance(folder, LocalFolder):
                    with folder.fetch(file) as path:
                        destination.upload_file(state, f"{state.run_name}/checkpoints/{file}", path, overwrite=True)

        dist.from_rank_zero(lambda: self._writes.start(state, contents, write, upload))
        if self._names_before_writes is None and claims_on(state, "store_checkpoint"):
            self._names_before_writes = self._names

    def _publish(self, name: str, latest: str, outdated: list[str], folder: Folder) -> None:
        if latest != name:
            folder.link(latest, name)
        for old in outdated:
            folder.remove(old)
        if outdated and self._has_shards:
            remove_shards(folder, outdated)

    def state_dict(self) -> dict[str, Any]:
        """Return the batch last saved, and the best score."""
        return {"saved_at": self._saved_at, "best": self._best.score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore them, if the run continues in its own folder."""
        if self._continues:
            self._saved_at = state["saved_at"]
        self._best.score = state["best"]


def _is_ahead(clock: dict[str, float], state: State) -> bool:
    """Whether the clock in a file's name is later than the run's."""
    now = state.timestamp.state_dict()
    return any(clock[field] > now[field] for field in clock if field in _CLOCK_ORDER[:4])


def _pattern(template: str, run_name: str) -> re.Pattern[str]:
    """Return a pattern of the names that a template gives in this run, on any number of ranks."""
    fixed, pieces, seen = template_fields(run_name), [], set()
    for literal, field, spec, _ in string.Formatter().parse(template):
        pieces.append(re.escape(literal))
        if field in ("run_name", "rank"):
            pieces.append(re.escape(format(fixed[field], spec or "")))
        elif field is not None:
            group = "?:" if field in seen or field in fixed else f"?P<{field}>"
            pieces.append(rf" *({group}[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)")
            seen.add(field)
    return re.compile("".join(pieces))


def save_as(state: State, location: str, weights_only: bool) -> str:
    """Write one checkpoint at a path or URL, which may be a template, and return where it went."""
    contents = snapshot(state, weights_only)
    folder, name = open_parent(dist.from_rank_zero(lambda: format_name(location, state.run_name, state.timestamp)))
    contents = store_shards(contents, state, folder, name)
    dist.from_rank_zero(lambda: commit(contents, folder, name))
    dist.from_rank_zero(folder.flush)
    return folder.location(name)
