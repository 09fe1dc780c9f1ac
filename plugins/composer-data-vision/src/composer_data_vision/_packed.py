"""The loader for a packed file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_core.loader import BatchLoader
from composer_data_vision._augment import IMAGENET_MEAN, IMAGENET_STD, Normalize, Statistic, crop, flip_, flip_mode
from composer_data_vision._checks import SPLIT_CHOICES, Root, check_min_scale, check_size, check_split
from composer_data_vision._classification import EVAL_SHARE
from composer_data_vision._format import PackedFile
from composer_data_vision._statistics import suited_to


def packed_images(
    root: Root,
    *,
    split: str,
    batch_size: int,
    size: int | None = None,
    min_scale: float | None = None,
    flip: bool | str = True,
    mean: Statistic = IMAGENET_MEAN,
    std: Statistic = IMAGENET_STD,
    shuffle: bool | None = None,
    drop_last: bool = False,
) -> BatchLoader:
    """Return the images of a file that ``composer pack`` wrote. ``loader.classes`` names the labels.

    Training takes a window of ``size`` x ``size`` at a random place in each image, and evaluation the central one.

    Args:
        root: The packed file.
        split: ``'train'``, ``'val'`` or ``'test'``. Each of the last two stands in for the other if that is missing.
        batch_size: The samples in a batch, per rank.
        size: At most the packed size, and by default 7/8 of it: 224 of 256.
        min_scale: In training, draw the window's share of the area from [``min_scale``, 1], once for each batch, and
            resize it to ``size``.
        flip: In training, mirror half of the images: ``True``, ``'random'`` or ``'alternating'``.
        mean: Subtracted from the images once they are scaled to [0, 1].
        std: What they are then divided by.
        shuffle: By default, only in training.
        drop_last: In training, leave out a last batch that is not full.
    """
    training, file = check_split(split) == "train", PackedFile(Path(root).expanduser())
    stored = next((name for name in SPLIT_CHOICES[split] if name in file.splits), None)
    if stored is None:
        raise ValueError(f"{root} has no split {split!r}, only {', '.join(file.splits)}. See `composer pack --help`.")
    size = round(file.size * EVAL_SHARE) if size is None else check_size(size)
    if size > file.size:
        raise ValueError(f"size={size} is larger than the {file.size} of {root}. Pack it again with --size {size}.")
    return _PackedLoader(
        file,
        stored,
        size,
        None if min_scale is None or not training else check_min_scale(min_scale),
        flip_mode(flip if training else False),
        Normalize(mean, std, channels=3),
        batch_size,
        shuffle=training if shuffle is None else shuffle,
        drop_last=drop_last and training,
    )


class _PackedLoader(BatchLoader):
    def __init__(
        self,
        file: PackedFile,
        split: str,
        size: int,
        min_scale: float | None,
        flip: str,
        normalize: Normalize,
        batch_size: int,
        **options: bool,
    ) -> None:
        self._images, self._labels = file.splits[split]
        super().__init__(len(self._labels), batch_size, **options)
        self.classes = file.classes
        self._file, self._training, self._size = file, split == "train", size
        self._min_scale, self._flip, self._normalize = min_scale, flip, normalize

    def load(self, indices: Tensor, epoch: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        side = self._window_side(generator)
        slack, shape = self._file.size - side, (2, len(indices))
        top, left = (
            torch.randint(slack + 1, shape, generator=generator) if self._training else torch.full(shape, slack // 2)
        )
        images = flip_(crop(self._images, indices, top, left, side, side), self._flip, indices, epoch, generator)
        labels = torch.from_numpy(self._labels[indices.numpy()].astype(np.int64))
        self._file.release()
        if side != self._size:
            images = functional.interpolate(images, self._size, mode="bilinear", antialias=True)
        return self._normalize(images), labels

    def join_run(self, model: nn.Module, data_version: int) -> None:
        """Normalise as the run's model asks. The Trainer calls this."""
        self._normalize = suited_to(model, self._normalize, data_version)

    def describe_inputs(self) -> dict[str, Any]:
        """Return the classes and how an image becomes an input, for ``composer predict``."""
        return self._normalize.describe([self._size] * 2, 3, self._size / self._file.size, self.classes)

    def _window_side(self, generator: torch.Generator) -> int:
        if self._min_scale is None:
            return self._size
        share = float(torch.empty(()).uniform_(self._min_scale, 1, generator=generator))
        return max(round(self._file.size * share**0.5), 1)
