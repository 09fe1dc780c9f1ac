"""The core's metrics. Importing this module imports torchmetrics, which takes seconds."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from composer_core.basics.loss import soft_cross_entropy


class CrossEntropy(Metric):
    """The mean cross entropy over every position that is not ignored."""

    higher_is_better = False
    full_state_update = False
    sum_loss: Tensor
    total_items: Tensor

    def __init__(self, ignore_index: int = -100, dist_sync_on_step: bool = False) -> None:
        super().__init__(dist_sync_on_step=dist_sync_on_step)
        self.ignore_index = ignore_index
        self.add_state("sum_loss", default=torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("total_items", default=torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, targets: Tensor) -> None:
        """Add logits ``(N, C, ...)`` and their class indices or probabilities."""
        self.sum_loss += soft_cross_entropy(preds.float(), targets, ignore_index=self.ignore_index, reduction="sum")
        scored = targets.sum(dim=1) > 0 if targets.is_floating_point() else targets.long() != self.ignore_index
        self.total_items += scored.sum()

    def compute(self) -> Tensor:
        """Return the mean so far."""
        return self.sum_loss / self.total_items


class MulticlassAccuracy(classification.MulticlassAccuracy):
    """torchmetrics' top-1 micro accuracy, with an update that leaves ignored labels out without reading the device."""

    def __init__(self, num_classes: int | None, ignore_index: int = -100) -> None:
        super().__init__(num_classes, average="micro", ignore_index=ignore_index, validate_args=False)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add logits ``(N, C, ...)`` or predicted classes, and the true ones."""
        if preds.ndim == target.ndim == 2 and preds.is_floating_point():
            raise ValueError(
                f"MulticlassAccuracy takes one class for each sample, and outputs {tuple(preds.shape)} have labels "
                f"{tuple(target.shape)}. Give the model metrics for its task, such as MultilabelAccuracy."
            )
        scored = target.long().ne(cast(int, self.ignore_index))
        right = (((preds.argmax(dim=1) if preds.ndim > target.ndim else preds) == target) & scored).sum()
        self.tp.add_(right)  # type: ignore[union-attr]
        self.fn.add_(scored.sum() - right)  # type: ignore[union-attr]
