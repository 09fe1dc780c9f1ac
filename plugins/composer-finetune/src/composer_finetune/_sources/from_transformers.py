"""transformers' image and text encoders."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from composer_finetune._sources.base import ImageEncoder, Inputs, Source, last_linear
from composer_finetune._task import Task

_PROBLEMS = {"multilabel": "multi_label_classification", "regression": "regression"}
_MOST_TOKENS = 512


def open_transformers(name: str, config: dict[str, Any], size: int | None) -> Source:
    if "vocab_size" in config:
        return _Text(name, config, size)
    if "num_channels" in config or "image_size" in config or "patch_size" in config:
        return _Image(name, config, size)
    raise ValueError(
        f"{name} is a {config.get('model_type')} model, and only an image or a text encoder is fine-tuned."
    )


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A new head is what we asked for, and needs no table of missing weights."""
    log = transformers.logging
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


class _Transformers(Source):
    format = "huggingface"
    _auto_class: str
    _preprocessor: Any

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self._name, self._config = name, config
        self.is_embedding_model = all(
            kind.endswith("Model") and "Head" not in kind for kind in config.get("architectures") or [""]
        )

    def network(self, task: Task) -> nn.Module:
        names = dict(enumerate(task.classes or ["value"]))
        with quiet():
            network, report = getattr(transformers, self._auto_class).from_pretrained(
                self._name,
                id2label=names,
                label2id={name: at for at, name in names.items()},
                problem_type=_PROBLEMS.get(task.kind, "single_label_classification"),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                dtype=torch.float32,
            )
        if len(report["missing_keys"]) > len(network.state_dict()) / 2:
            raise ValueError(f"Most weights of {type(network).__name__} are not in {self._name}. Choose another model.")
        self._pass_features_through(network, report["missing_keys"])
        return network  # type: ignore[no-any-return]

    def _pass_features_through(self, network: nn.Module, missing: set[str]) -> None:
        """Start an untrained layer before the head as the identity. An embedding model never trained its pooler."""
        head, _ = last_linear(network)
        for name, layer in network.named_modules():
            is_new = f"{name}.weight" in missing or (self.is_embedding_model and name.endswith("pooler.dense"))
            if is_new and name != head and isinstance(layer, nn.Linear) and layer.in_features == layer.out_features:
                nn.init.eye_(layer.weight)
                nn.init.zeros_(layer.bias)

    def logits(self, network: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
        return network(**inputs).logits

    def save(self, network: Any, task: Task, folder: Path) -> None:
        with quiet():
            network.save_pretrained(folder)
            self._preprocessor.save_pretrained(folder)


class _Text(_Transformers):
    takes_images = False
    _auto_class = "AutoModelForSequenceClassification"

    def __init__(self, name: str, config: dict[str, Any], size: int | None) -> None:
        super().__init__(name, config)
        tokenizer = self._preprocessor = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
        longest = min(tokenizer.model_max_length, config.get("max_position_embeddings") or tokenizer.model_max_length)
        if size is not None and size > longest:
            raise ValueError(f"For texts, --size is the most tokens of a sample, and {name} takes up to {longest}.")
        is_ours = "problem_type" in config
        tokenizer.model_max_length = size or (longest if is_ours else min(longest, _MOST_TOKENS))
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def network(self, task: Task) -> nn.Module:
        network: Any = super().network(task)
        network.config.pad_token_id = self._preprocessor.pad_token_id
        return network  # type: ignore[no-any-return]

    def encode(self, inputs: Inputs) -> dict[str, Tensor]:
        texts = [list(column) for column in zip(*inputs, strict=True)]
        return {
            key: torch.tensor(rows) for key, rows in self._preprocessor(*texts, padding=True, truncation=True).items()
        }

    def describe(self) -> dict[str, Any]:
        return {"tokenizer": type(self._preprocessor).__name__, "max_length": self._preprocessor.model_max_length}


class _Image(ImageEncoder, _Transformers):
    _auto_class = "AutoModelForImageClassification"

    def __init__(self, name: str, config: dict[str, Any], size: int | None) -> None:
        super().__init__(name, config)
        with quiet():
            self._preprocessor = transformers.AutoImageProcessor.from_pretrained(name)
            if size is not None:
                self._preprocessor = transformers.AutoImageProcessor.from_pretrained(name, **self._sizes(size))
        self.transform = lambda image: self._preprocessor(image, return_tensors="pt")["pixel_values"][0]

    def _side(self) -> int:
        return int(self._preprocessor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"].shape[-1])

    def _sizes(self, side: int) -> dict[str, Any]:
        factor, settings = side / self._side(), self.describe()
        tables = {key: settings[key] for key in ("size", "crop_size") if settings.get(key)}
        return {key: {edge: round(n * factor) for edge, n in table.items() if n} for key, table in tables.items()}

    def describe(self) -> dict[str, Any]:
        return dict(self._preprocessor.to_dict())

    def network(self, task: Task) -> nn.Module:
        network: Any = super().network(task)
        tables = [one for one in network.modules() if isinstance(getattr(one, "position_embeddings", 0), nn.Parameter)]
        if tables and (side := self._side()) != network.config.image_size:
            _resize_positions(network, tables[0], side)
        return network  # type: ignore[no-any-return]


def _resize_positions(network: Any, embeddings: Any, side: int) -> None:
    """Interpolate the positions once, so that the saved model is an ordinary one of the new size."""
    old, patch = embeddings.position_embeddings, network.config.patch_size
    if side % patch:
        raise ValueError(
            f"This model's patches are {patch} pixels wide. Give a multiple, as --size {side // patch * patch}."
        )
    before, after = network.config.image_size // patch, side // patch
    prefix, grid = old.detach().tensor_split([old.shape[1] - before**2], dim=1)
    grid = nn.functional.interpolate(grid.mT.unflatten(2, (before, before)), after, mode="bicubic").flatten(2).mT
    embeddings.position_embeddings = nn.Parameter(torch.cat([prefix, grid], dim=1))
    network.config.image_size = side
    for module in embeddings.modules():
        if hasattr(module, "image_size"):
            module.image_size = side if isinstance(module.image_size, int) else (side, side)
