"""torchvision's classifiers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import models

from composer_finetune._sources.base import ImageEncoder, Source, last_linear
from composer_finetune._task import Task


class Torchvision(ImageEncoder, Source):
    """The default weights of an architecture, or those in ``folder``."""

    format = "torchvision"
    is_embedding_model = False

    def __init__(self, config: dict[str, Any], size: int | None, folder: Path | None = None) -> None:
        self._name, self._folder, self._config = config["torchvision"], folder, config
        if self._name not in models.list_models(models):
            raise ValueError(f"torchvision has no classifier {self._name!r}. See torchvision.models.list_models().")
        self._weights = models.get_model_weights(self._name).DEFAULT
        own, size = self._weights.transforms(), size or config.get("size")
        if size and size != own.crop_size[0] and self._name.startswith(("vit", "maxvit")):
            raise ValueError(f"torchvision's {self._name} takes one size. Leave out --size, or use timm's version.")
        self._size = size or own.crop_size[0]
        self._resize = round(self._size * own.resize_size[0] / own.crop_size[0])
        self.transform = self._preset = self._weights.transforms(crop_size=self._size, resize_size=self._resize)

    def describe(self) -> dict[str, Any]:
        statistics = {"mean": self._preset.mean, "std": self._preset.std}
        return {
            "resize": self._resize,
            "crop": self._size,
            "interpolation": self._preset.interpolation.value,
            **statistics,
        }

    def network(self, task: Task) -> nn.Module:
        if self._folder is None:
            network = models.get_model(self._name, weights=self._weights)
            for name in {"aux1", "aux2", "AuxLogits"} & dict(network.named_children()).keys():
                setattr(network, name, None)
                network.aux_logits = False
        else:
            network = models.get_model(self._name, num_classes=self._config["num_classes"], **self._config["arguments"])
            network.load_state_dict(load_file(self._folder / "model.safetensors"))
        name, head = last_linear(network)
        if head.out_features != task.outputs:
            network.set_submodule(name, nn.Linear(head.in_features, task.outputs))
        return network

    def save(self, network: nn.Module, task: Task, folder: Path) -> None:
        arguments = {
            name: getattr(network, name) for name in ("aux_logits", "transform_input") if hasattr(network, name)
        }
        arguments |= {"init_weights": False} if arguments else {}
        config = {"torchvision": self._name, "num_classes": task.outputs, "size": self._size, "arguments": arguments}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        save_file({name: one.contiguous() for name, one in network.state_dict().items()}, folder / "model.safetensors")
