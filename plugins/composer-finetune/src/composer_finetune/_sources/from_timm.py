"""timm's models."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save_file
from torch import nn

from composer_finetune._sources.base import ImageEncoder, Source
from composer_finetune._task import Task

_PREPROCESSING = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
_OF_THE_ORIGINAL = ("url", "file", "hf_hub_id", "hf_hub_filename", "source", "test_input_size", "test_crop_pct")


def config_of(name: str) -> dict[str, Any] | None:
    """Return what ``config.json`` would hold for a model that timm knows by heart."""
    if not timm.is_model(name.partition(".")[0]):
        return None
    if name not in timm.list_pretrained() and not timm.is_model_pretrained(name):
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise ValueError(f"timm has no pretrained weights for {name!r}. Those of its architecture are: {tags}.")
    return {"architecture": name.partition(".")[0], "pretrained_cfg": timm.get_pretrained_cfg(name).to_dict()}


class Timm(ImageEncoder, Source):
    format = "timm"

    def __init__(self, name: str, config: dict[str, Any], size: int | None) -> None:
        self._name, self._config, self._settings = name, config, dict(config["pretrained_cfg"])
        self._arguments = dict(config.get("model_args", {}))
        self.is_embedding_model = not config.get("num_classes", self._settings.get("num_classes"))
        if size is not None:
            self._settings["input_size"] = (3, size, size)
            self._arguments |= {"img_size": size} if self._settings.get("fixed_input_size") else {}
        self.transform = timm.data.create_transform(**self.describe())

    def describe(self) -> dict[str, Any]:
        resolved = timm.data.resolve_data_config(pretrained_cfg=self._settings)
        return {key: tuple(value) if isinstance(value := resolved[key], list) else value for key in _PREPROCESSING}

    def network(self, task: Task) -> nn.Module:
        return timm.create_model(self._name, pretrained=True, num_classes=task.outputs, **self._arguments)

    def save(self, network: nn.Module, task: Task, folder: Path) -> None:
        settings = {key: value for key, value in self._settings.items() if key not in _OF_THE_ORIGINAL}
        config = {
            "architecture": self._config["architecture"],
            "num_classes": task.outputs,
            "label_names": list(task.classes) or ["value"],
            "model_args": self._arguments,
            "pretrained_cfg": settings | {"num_classes": task.outputs, "custom_load": False, "label_offset": 0},
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        save_file({name: one.contiguous() for name, one in network.state_dict().items()}, folder / "model.safetensors")
