"""A finished run's folder, and the card that says what its model is."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from composer_core.file_helpers import written_whole

MODEL, _CARD, _CARD_VERSION = "model", "composer.json", 1


class Finished:
    """What every kind of finished run has."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._model_folder = folder, model_folder_in(folder)

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of ``summary.json``."""
        return dict(json.loads((self.folder / "summary.json").read_bytes()))


def model_folder_in(folder: Path) -> Path | None:
    """Return where a run's model is, if it was written. ``folder`` may be that place itself."""
    found = next((one for one in (folder / MODEL, folder) if (one / _CARD).is_file()), None)
    if found is None and not (folder / "recipe.toml").is_file():
        raise FileNotFoundError(f"{folder} is not a run's folder: it has no recipe.toml. Give what --output named.")
    return found


def read_card(folder: Path) -> dict[str, Any]:
    card = dict(json.loads((folder / _CARD).read_bytes()))
    if card["version"] > _CARD_VERSION:
        raise ValueError(f"{folder} was written by a later release. Upgrade composer-finetune.")
    return card


@contextlib.contextmanager
def writing_model(folder: Path, card: Mapping[str, Any]) -> Iterator[Path]:
    """Give the folder to write a model in, and last write the card that marks it whole."""
    folder.mkdir(exist_ok=True)
    (folder / _CARD).unlink(missing_ok=True)
    yield folder
    write_json(folder / _CARD, {"version": _CARD_VERSION, **card})


def write_json(path: Path, contents: Any) -> None:
    with written_whole(path) as partial:
        partial.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")


def check_empty(output: Path) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists already. Choose another --output.")
