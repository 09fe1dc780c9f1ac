"""A classifier's default metrics, which are built before anyone knows what kind of labels they will get."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from composer_core.basics import metrics
from composer_core.basics._labels import (
    BINARY_LOSSES,
    REGRESSION_LOSSES,
    are_bits,
    are_probabilities,
    channels,
    one_per_output,
)
from composer_core.basics._messages import warn

_ON_PROBABILITIES = (functional.binary_cross_entropy, *REGRESSION_LOSSES)
_ENOUGH = 16  # outputs, to tell logits from probabilities by their range


class _AnyLabels(Metric):
    """Beside the score for classes, keeps one for a yes or no per output. All labels seen decide which is reported.

    Attributes:
        tally: The outputs scored as yes or no, the sum of their scores, the labels that rule out classes, those
            that rule out yes or no, and the outputs that are no probability.
    """

    tally: Tensor
    ignore_index: Any
    _has_warned = False

    def set_up(self, loss: Any, ends_in_sigmoid: bool, is_train: bool) -> Any:
        """Say what the outputs are trained for, and return the metric."""
        self._gives_probabilities = ends_in_sigmoid or loss in _ON_PROBABILITIES
        self._is_guess = not is_train and (loss is None or (ends_in_sigmoid and loss not in _ON_PROBABILITIES))
        self._may_have_no_class = loss in BINARY_LOSSES
        if not is_train:  # all ranks need the same states. In training, one more would be reset at every step
            self.add_state("tally", torch.zeros(5), dist_reduce_fx="sum")
        return self

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add outputs, and class indices or a label for each output."""
        if (target.ndim == 1 and preds.ndim == 2 and preds.shape[1] > 1) or not preds.is_floating_point():
            self._add_classes(preds, target.long())
        elif one_per_output(target, preds):
            labels = target.reshape(preds.shape).float()
            self._add_tally(preds, labels)
            if channels(preds) > 1:
                self._add_classes(preds, labels)
        elif preds.ndim > target.ndim:
            self._add_classes(preds, target)
        else:
            self._add_tally(preds, None)

    def _add_tally(self, preds: Tensor, labels: Tensor | None) -> None:
        if "tally" not in self._defaults:
            self.add_state("tally", torch.zeros(5, device=preds.device), dist_reduce_fx="sum")
        if labels is None:  # they fit the outputs in no way
            self.tally += 1
            return
        scored, no_class = labels != self.ignore_index, labels.new_ones(())
        if channels(preds) > 1:
            no_class = (~are_probabilities(labels) | ((labels.sum(dim=1) == 0) & self._may_have_no_class)).sum()
        score = self._score_each(preds.float(), labels.clamp(0, 1)).where(scored, 0).sum()
        no_bit, no_probability = (scored & ~are_bits(labels)).sum(), ((preds < 0) | (preds > 1)).sum()
        self.tally += torch.stack([scored.sum(), score, no_class, no_bit, no_probability])

    def compute(self) -> Any:
        """Return the score for the labels' kind, or no result for quantities."""
        scored, _, no_class, no_bit, no_probability = self.tally.tolist() if "tally" in self._defaults else [0] * 5
        if not no_class:
            return self._class_score()
        if no_bit:
            self._warn_once(
                f"{type(self).__name__} is not reported, because the labels are neither classes nor 0 and 1. For a "
                "regression, give ComposerClassifier train_metrics= and val_metrics=, such as MeanSquaredError()."
            )
            return {}
        if self._is_guess and scored >= _ENOUGH:
            self._check_range(in_range=not no_probability)
        return self._binary_score(self.tally[1] / self.tally[0])

    def _check_range(self, in_range: bool) -> None:
        if in_range != self._gives_probabilities:
            self._is_guess = False
            taken, seen = ("logits", "all") if in_range else ("probabilities", "not all")
            warn(
                f"{type(self).__name__} takes the outputs for {taken}, but {seen} of them lie between 0 and 1. If that "
                "is wrong, pass loss_fn=nn.BCELoss() for probabilities, or give ComposerClassifier train_metrics= and "
                "val_metrics=."
            )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _binary_score(self, mean: Tensor) -> Tensor:
        return mean

    _add_classes: Any
    _class_score: Any
    _score_each: Any


class CrossEntropy(_AnyLabels, metrics.CrossEntropy):
    """The mean cross entropy: over the classes, or binary for each output."""

    _add_classes = metrics.CrossEntropy.update
    _class_score = metrics.CrossEntropy.compute

    def _score_each(self, preds: Tensor, labels: Tensor) -> Tensor:
        logits = preds.logit(1e-7) if self._gives_probabilities else preds
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


class _Accuracy(_AnyLabels, metrics.MulticlassAccuracy):
    _class_score = metrics.MulticlassAccuracy.compute

    def _add_classes(self, preds: Tensor, target: Tensor) -> None:
        if target.is_floating_point() and target.ndim == preds.ndim:
            target = target.argmax(dim=1).masked_fill(target.sum(dim=1) == 0, self.ignore_index)
        metrics.MulticlassAccuracy.update(self, preds, target)

    def _score_each(self, preds: Tensor, labels: Tensor) -> Tensor:
        return ((preds > (0.5 if self._gives_probabilities else 0)) == labels).float()


class BinaryAccuracy(_Accuracy):
    """The share of the samples or pixels whose one output is on the side of their label."""


class MulticlassAccuracy(_Accuracy):
    """Top-1 accuracy. For multi-hot labels, the share of the outputs that are on the side of their label."""

    _reported_as: str | None = None

    def _class_score(self) -> Tensor:
        if self._reported_as and self.tally[0]:  # a multi-label batch that happens to have one label in each row
            return self.tally[1] / self.tally[0]
        return metrics.MulticlassAccuracy.compute(self)

    def _binary_score(self, mean: Tensor) -> Tensor:
        self._reported_as = "MultilabelAccuracy"
        self._warn_once(
            "The labels are multi-label, so MultilabelAccuracy is reported in place of MulticlassAccuracy. To choose "
            "the metrics, or to name one in save_best_metric, give ComposerClassifier train_metrics= and val_metrics=."
        )
        return mean
