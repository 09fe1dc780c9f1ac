"""The output folder: which one a run gets, and when its files are written and replaced."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer_core import dist
from composer_core.callback import Callback
from composer_core.checkpoint import CheckpointSaver
from composer_core.file_helpers import format_name, written_whole
from composer_core.logger import Logger
from composer_core.state import State
from composer_recipes._building import join_ranks, resolve
from composer_recipes._leftovers import Leftover, leftovers
from composer_recipes._recipe import Recipe

RECIPE, SUMMARY, CURVES = "recipe.toml", "summary.json", "curves.png"
INPUTS, _INPUTS_VERSION = "inputs.json", 1
_SOURCE = ".source"  # names the recipe file that the folder's run came from


class Output(Callback):
    """Takes the folder over at the first update, so that a run that makes none leaves what is there as it is.

    ``settings`` are the Trainer's arguments, from the recipe and from the caller.
    """

    def __init__(self, folder: Path, recipe: Recipe, settings: dict[str, Any]) -> None:
        self.folder, self._recipe, self._settings = folder, recipe, settings
        self._held = dist.from_rank_zero(self._refuse_to_overwrite)
        self._resumes = self._has_begun = False
        self._outdated: list[Leftover] = []

    def after_load(self, state: State, logger: Logger) -> None:
        self._resumes = bool(self._held and self._settings.get("autoresume") and int(state.timestamp.batch))
        if self._held and self._settings.get("save_overwrite") and not self._resumes:
            dist.from_rank_zero(lambda: self._find_outdated(state))  # now, while none of the files is this run's

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self._has_begun:
            self._has_begun = True
            dist.from_rank_zero(lambda: self._take_over(state))

    def fit_end(self, state: State, logger: Logger) -> None:
        if not self._resumes:  # a new run of no length still has a recipe and a score
            self.batch_end(state, logger)

    def lacks_summary(self) -> bool:
        return dist.from_rank_zero(lambda: not (self.folder / SUMMARY).exists())

    def write(self, name: str, text: str) -> None:
        with written_whole(self.folder / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def withdraw(self, state: State) -> None:
        """After a failure, free the folder for the corrected command if there is nothing to resume or to lose."""
        is_saved = any(saver.saved_checkpoints for saver in _savers(state))
        if state.is_rank_zero and self._has_begun and not (self._held or is_saved):
            for name in (RECIPE, _SOURCE, INPUTS):
                (self.folder / name).unlink(missing_ok=True)

    def _refuse_to_overwrite(self) -> bool:
        """Return whether the folder holds a run."""
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"The output folder {self.folder} is a file. Choose another.")
        taken = [name for name in (RECIPE, SUMMARY) if (self.folder / name).exists()]
        if taken and not (self._settings.get("autoresume") or self._settings.get("save_overwrite")):
            raise FileExistsError(
                f"{self.folder} already holds a run's {taken[0]}. Choose another output folder, or set "
                "trainer.autoresume=true to continue that run, or trainer.save_overwrite=true to replace it."
            )
        return bool(taken)

    def _find_outdated(self, state: State) -> None:
        self._outdated = leftovers(self.folder, [one for one in _savers(state) if one.overwrite], state.run_name)
        if not (start := self._settings.get("load_path")):
            return
        start = start if os.path.exists(start) else format_name(start, state.run_name)
        if _real(start) in {_real(folder.location(name)) for folder, name in self._outdated}:
            raise ValueError(
                f"trainer.save_overwrite would remove {start}, which the run starts from. Choose another output "
                "folder, or load a copy of that checkpoint."
            )

    def _take_over(self, state: State) -> None:
        """The old goes first, so that a kill never leaves the new recipe beside the old results."""
        for name in (SUMMARY, CURVES, INPUTS):
            (self.folder / name).unlink(missing_ok=True)
        for folder, name in self._outdated:
            folder.remove(name)
        for folder in {folder for folder, _ in self._outdated}:
            folder.flush()
        self.write(RECIPE, self._as_run(state).to_toml())
        if (source := _source(self._recipe, self.folder)) != RECIPE:
            self.write(_SOURCE, source)
        if inputs := describe_inputs(state.train_dataloader):
            self.write(INPUTS, json.dumps({"version": _INPUTS_VERSION, **inputs}, indent=2) + "\n")

    def _as_run(self, state: State) -> Recipe:
        given = {key: value for key, value in self._settings.items() if type(value) in (bool, int, float, str)}
        seed = {"seed": state.seed} if self._resumes else {}  # the checkpoint's, whatever was asked for
        trainer = self._recipe.tables["trainer"] | given | seed
        return replace(self._recipe, tables=self._recipe.tables | {"trainer": trainer})


def describe_inputs(loader: Any) -> dict[str, Any] | None:
    """Return the classes and the preprocessing that a loader or its dataset describes, if either does."""
    owners: list[Any] = [
        owner for owner in (loader, getattr(loader, "dataset", None)) if hasattr(owner, "describe_inputs")
    ]
    return owners[0].describe_inputs() if owners else None


@contextlib.contextmanager
def default_output(recipe: Recipe) -> Iterator[Path]:
    """Choose ``runs/NAME``, numbered if it is taken, unless the run is to resume there. Every rank gets the same."""
    recipe = resolve(recipe)
    settings = recipe.tables["trainer"]
    name = (settings.get("run_name") or recipe.name).replace("/", "_").replace("\\", "_").strip(".") or "run"
    join_ranks(settings)
    folder = dist.from_rank_zero(lambda: _own_folder(name, recipe) if settings.get("autoresume") else _new_folder(name))
    try:
        yield folder
    finally:
        if dist.get_global_rank() == 0:
            _remove_if_unused(folder)


def _new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()  # making it is what claims it, should two runs start together
        except FileExistsError:
            continue
        break
    return folder


def _own_folder(name: str, recipe: Recipe) -> Path:
    """Refuse another recipe's folder. A numbered one would quietly start a moved recipe's run again."""
    folder = Path("runs", name)
    folder.mkdir(parents=True, exist_ok=True)
    source = _source(recipe, folder)
    if (folder / RECIPE).exists():
        if source == RECIPE or _read(folder / RECIPE) == recipe.to_toml():
            return folder
    else:
        with contextlib.suppress(FileExistsError), (folder / _SOURCE).open("x", encoding="utf-8") as claim:
            claim.write(source)
    if (owner := _read(folder / _SOURCE)) != source:
        shown = os.path.normpath(folder / owner) if os.sep in owner else owner or "another recipe"
        raise FileExistsError(
            f"{folder} belongs to a run of {shown}, which autoresume would continue with {recipe.source}. Give this "
            f"run a folder of its own with --output, or pass --output {folder} to continue that one."
        )
    return folder


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not (folder / RECIPE).exists():
            (folder / _SOURCE).unlink(missing_ok=True)
            for name in ("checkpoints", "traces"):
                with contextlib.suppress(OSError):
                    (folder / name).rmdir()
            folder.rmdir()  # succeeds only if the run ended before it wrote anything


def _source(recipe: Recipe, folder: Path) -> str:
    """A bundled name, or the file's path from the folder, which stays true when the project is moved."""
    file = Path(recipe.source).expanduser()
    return os.path.relpath(file.resolve(), folder.resolve()) if file.is_file() else recipe.source


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _real(location: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(location))


def _savers(state: State) -> list[CheckpointSaver]:
    return [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]
