"""Overlap between predicted and true masks. Unlike torchmetrics' own, updating these reads nothing from the device."""

import torch
from torch import Tensor
from torchmetrics import Metric


class _Overlap(Metric):
    higher_is_better = True
    full_state_update = False
    confusion: Tensor  # (true class, predicted class)

    def __init__(self, channels: int, ignore_index: int) -> None:
        super().__init__()
        if channels < 2:
            raise ValueError(
                f"{type(self).__name__} picks the highest of two or more logits at each pixel. For binary masks, give "
                "the model num_classes=2."
            )
        self.ignore_index = ignore_index
        self.add_state("confusion", default=torch.zeros(channels, channels, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Add logits ``(N, C, ...)`` and their masks ``(N, ...)``."""
        channels = len(self.confusion)
        if logits.shape[1] != channels or targets.numel() * channels != logits.numel():
            raise ValueError(
                f"This {type(self).__name__} takes logits (N, {channels}, ...) and masks (N, ...), "
                f"not {tuple(logits.shape)} and {tuple(targets.shape)}. Check its num_classes."
            )
        targets = targets.long().flatten()
        scored = (targets != self.ignore_index) & (targets >= 0) & (targets < channels)
        cells = targets * scored * channels + logits.argmax(dim=1).flatten()
        self.confusion.view(-1).index_add_(0, cells, scored.long())

    def _areas(self) -> tuple[Tensor, Tensor]:
        """Return each class's intersection, and the sum of its true and predicted areas."""
        return self.confusion.diagonal(), self.confusion.sum(dim=0) + self.confusion.sum(dim=1)


class MIoU(_Overlap):
    """Intersection over union, in percent, averaged over the classes that occur or are predicted."""

    def __init__(self, num_classes: int, ignore_index: int = -1) -> None:
        super().__init__(num_classes, ignore_index)

    def compute(self) -> Tensor:
        """Return the score over all pixels so far."""
        shared, total = self._areas()
        return 100 * (shared / (total - shared)).nanmean()


class Dice(_Overlap):
    """The Dice score, in percent, averaged over the foreground classes that occur or are predicted.

    ``num_classes`` counts the foreground alone: the logits have one more channel, the background, at 0.
    """

    def __init__(self, num_classes: int, ignore_index: int = -1) -> None:
        super().__init__(num_classes + 1, ignore_index)

    def compute(self) -> Tensor:
        """Return the score over all pixels so far."""
        shared, total = self._areas()
        return 100 * (2 * shared / total)[1:].nanmean()
