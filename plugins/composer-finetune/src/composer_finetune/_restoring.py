"""Bringing back the model of a run of ``composer train``, with or without its data."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional

from composer_core.file_helpers import format_name
from composer_core.trainer import Trainer
from composer_finetune._sources.base import ImageEncoder
from composer_recipes import Recipe, build_trainer, describe_inputs, load_recipe

_INPUTS_VERSION = 1
_WITHOUT_DATA = {"train_dataloader": None, "eval_dataloader": None, "schedulers": None}


def restore(folder: Path, changes: Mapping[str, Any] | None = None, with_data: bool = False) -> Trainer:
    """Return a Trainer with the run's best checkpoint, or else its last. It writes nothing."""
    recipe = load_recipe(folder / "recipe.toml")
    kept = {
        key: value for key, value in recipe.tables["trainer"].items() if not key.startswith(("save_", "load_", "auto"))
    }
    quiet = recipe.override({"trainer": kept, "callbacks": {}, "loggers": {}, **(changes or {})})
    arguments: dict[str, Any] = {
        "load_path": _checkpoint(folder, recipe),
        "progress_bar": False,
        "log_to_console": False,
    }
    return build_trainer(quiet, **(arguments if with_data else arguments | _WITHOUT_DATA))


def _checkpoint(folder: Path, recipe: Recipe) -> str:
    own = recipe.get("trainer.save_folder") or recipe.get("callbacks.CheckpointSaver.folder")
    saves = format_name(own, recipe.get("trainer.run_name", "")) if own else str(folder / "checkpoints")
    best = Path(saves, "best-rank0.pt")
    if recipe.get("trainer.save_best_metric") and best.exists():
        return str(best)
    latest = f"{saves}/{format_name(recipe.get('trainer.save_latest_filename', 'latest-rank{rank}.pt'), '')}"
    if "://" not in latest and not Path(latest).exists():
        raise FileNotFoundError(f"The run in {folder} has no checkpoint {latest}. Finish it, or resume it first.")
    return latest


def stored_inputs(folder: Path) -> dict[str, Any]:
    """Return the classes and the preprocessing. A run of release 1 did not store them, so its data is asked."""
    path = folder / "inputs.json"
    inputs = json.loads(path.read_bytes()) if path.exists() else None
    if inputs and inputs["version"] > _INPUTS_VERSION:
        raise ValueError(f"{path} was written by a later release. Upgrade composer-finetune.")
    return inputs or describe_inputs(restore(folder, with_data=True).state.train_dataloader) or {}


class DescribedImages(ImageEncoder):
    """The preprocessing that a loader's ``describe_inputs`` gave."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self.transform = settings, self._transform

    def describe(self) -> dict[str, Any]:
        return self._settings

    def _transform(self, image: Image.Image) -> Tensor:
        settings, box = self._settings, None
        if settings["crop"]:
            side = min(image.size) * settings["crop"]
            left, top = (image.width - side) / 2, (image.height - side) / 2
            box = (left, top, left + side, top + side)
        image = image.resize(settings["size"][::-1], Image.Resampling.BILINEAR, box)
        pixels = functional.to_tensor(image.convert("L") if settings["channels"] == 1 else image)
        mean, std = (torch.tensor(settings[key])[:, None, None] for key in ("mean", "std"))
        return (pixels - mean) / std  # type: ignore[no-any-return]
