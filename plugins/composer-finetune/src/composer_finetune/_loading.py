"""Batches of a user's labelled images or texts."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from composer_core import dist
from composer_core.iter_helpers import ensure_tuple
from composer_core.loader import BatchLoader
from composer_finetune._finding import Sample, find_labelled
from composer_finetune._sources.base import Encoder
from composer_finetune._sources.opening import open_source
from composer_finetune._splitting import prepare
from composer_finetune._task import Task


def labelled_data(
    root: str | os.PathLike[str],
    *,
    split: str,
    batch_size: int,
    model: str,
    task: str = "multiclass",
    classes: Sequence[str] = (),
    size: int | None = None,
    input: str | Sequence[str] = (),
    label: str | Sequence[str] = (),
    separator: str = "",
    flip: bool = False,
) -> BatchLoader:
    """Return a split of class folders or tables, as dicts of a pretrained model's inputs and ``labels``.

    Args:
        root: A table, or a folder of tables or of images.
        split: ``'train'``, ``'val'`` or ``'test'``. Without validation data, a stratified part of training is held out.
        batch_size: The samples in a batch, per rank.
        model: The model whose preprocessing is used. It, ``task``, ``classes`` and ``size`` are as for ``pretrained``.
        input: The column of the images or texts, or the two of a pair. Inferred if that is unambiguous.
        label: The column of the labels, or one of 0 and 1 for each label. Likewise.
        separator: What parts a sample's several labels in one cell.
        flip: In training, mirror each image in every other epoch.
    """
    source, wanted = open_source(model, size), Task(task, tuple(classes), separator)
    if flip and not source.takes_images:
        raise ValueError("flip is for images, and this model takes texts.")
    found = find_labelled(Path(root).expanduser(), source.takes_images, ensure_tuple(input), ensure_tuple(label))
    prepare(found, wanted, source.takes_images)
    if split not in found.splits:
        raise ValueError(f"{root} has no labelled split {split!r}, only {', '.join(found.splits)}.")
    return SampleLoader(found.splits[split], source, wanted, batch_size, training=split == "train", flip=flip)


class SampleLoader(BatchLoader):
    """Encodes samples as they are asked for. Outside training, texts come in order of length, to save padding."""

    def __init__(
        self, samples: list[Sample], encoder: Encoder, task: Task, batch_size: int, training: bool, flip: bool = False
    ) -> None:
        spares_batch_norm = training and encoder.takes_images and len(samples) > batch_size * dist.get_world_size()
        super().__init__(len(samples), batch_size, shuffle=training, drop_last=spares_batch_norm)
        self._samples = samples if training or encoder.takes_images else sorted(samples, key=_characters)
        self._encoder, self._flips = encoder, flip and training
        self._labels = task.encode([sample.label for sample in self._samples])

    def load(self, indices: Tensor, epoch: int, generator: torch.Generator) -> Any:
        batch = self._encoder.encode([self._samples[index].inputs for index in indices.tolist()])
        if self._flips:
            rows = (indices + epoch) % 2 == 1
            batch["pixel_values"][rows] = batch["pixel_values"][rows].flip(3)
        return {**batch, "labels": self._labels[indices]}

    def fingerprint(self) -> str:
        """Return a digest of the names or texts and the labels, by which a resumed run knows its data."""
        inputs = [sample.name if self._encoder.takes_images else sample.inputs for sample in self._samples]
        return hashlib.sha256(ascii((inputs, self._labels.tolist())).encode()).hexdigest()


def _characters(sample: Sample) -> int:
    return sum(map(len, sample.inputs))
