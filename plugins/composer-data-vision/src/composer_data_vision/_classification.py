"""The usual ImageNet preprocessing, for any source of labelled image files."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils import data

from composer_data_vision._augment import Normalize, Statistic
from composer_data_vision._checks import check_min_scale, check_size
from composer_data_vision._files import center_square, pixels
from composer_data_vision._splits import Listing, Naming, Versioned
from composer_data_vision._statistics import suited_to

EVAL_SHARE = 224 / 256


class Preprocess:
    """Of an RGB image, in training a random resized crop and a flip; otherwise the central crop."""

    def __init__(self, training: bool, size: int, min_scale: float, flip: bool, mean: Statistic, std: Statistic):
        if not isinstance(flip, bool):
            raise ValueError(f"flip must be true or false for image files, not {flip!r}.")
        self._size, self._flip = check_size(size), flip and training
        self.normalize = Normalize(mean, std, channels=3)
        self._crop = None
        if training:
            from torchvision.transforms import RandomResizedCrop  # late: it takes seconds to import

            self._crop = RandomResizedCrop(size, scale=(check_min_scale(min_scale), 1.0))

    def for_evaluation(self) -> "Preprocess":
        plain = copy.copy(self)
        plain._crop, plain._flip = None, False
        return plain

    def __call__(self, image: Image.Image) -> Tensor:
        image = self._crop(image) if self._crop else center_square(image, self._size, EVAL_SHARE)
        if self._flip and torch.rand(()) < 0.5:
            image = ImageOps.mirror(image)
        return self.normalize(pixels(image))


class LabelledImages(Versioned, data.Dataset[tuple[Tensor, int]]):
    """Pairs of a preprocessed image and its label, from ``(source, label)`` pairs and a way to read and to name one."""

    def __init__(
        self,
        listing: Listing,
        read: Callable[[Any], Image.Image],
        name_of: Naming,
        transform: Callable[[Image.Image], Tensor],
        classes: Sequence[str] = (),
    ) -> None:
        self.samples, self.transform, self.classes = listing.items, transform, list(classes)
        self._listing, self._read, self._name_of = listing, read, name_of

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        source, label = self.samples[index]
        return self.transform(self._read(source)), label

    def join_run(self, model: nn.Module, data_version: int) -> bool:
        has_changed = super().join_run(model, data_version)
        if isinstance(self.transform, Preprocess):  # a user may have put in another
            self.transform.normalize = suited_to(model, self.transform.normalize, self._version)
        return has_changed

    def describe_inputs(self) -> dict[str, Any] | None:
        """Return the classes and how an image becomes an input, for ``composer predict``."""
        if not isinstance(self.transform, Preprocess):
            return None
        return self.transform.normalize.describe([self.transform._size] * 2, 3, EVAL_SHARE, self.classes)

    def hold_out(self, share: float) -> tuple["LabelledImages", "LabelledImages"]:
        """Return the images to train on, and a ``share`` chosen by name to evaluate on unaugmented."""
        is_as_built = self.samples is self._listing.items or self.samples is self._listing.first
        listing = self._listing if is_as_built else Listing(self.samples, self.samples)
        kept, held = copy.copy(self), copy.copy(self)
        kept._listing, held._listing = listing.parts(share, self._name_of)
        kept.samples, held.samples = (part._listing.at(self._version) for part in (kept, held))
        if isinstance(self.transform, Preprocess):
            held.transform = self.transform.for_evaluation()
        return kept, held

    def _reread(self) -> bool:
        if differs := self._listing.items != self._listing.first:
            self.samples = self._listing.at(self._version)
        return differs
