"""Label smoothing (Szegedy et al., 2016): spread a little of each label evenly over the classes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from composer_core.advice import Advice, Situation
from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import Key, get_field, replace_field
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.state import State
from composer_core.targets import Targets

__all__ = ["LabelSmoothing", "smooth_labels"]


def smooth_labels(logits: Tensor, target: Tensor, smoothing: float = 0.1, *, ignore_index: int = -100) -> Tensor:
    """Return ``(1 - smoothing) * one_hot(target) + smoothing / C``, shaped like ``logits``.

    Positions whose label is ``ignore_index`` are all zero, as are (with a warning) those of no class, and the others
    are scaled up to make up for them. So ``F.cross_entropy`` of the result, without class weights, equals torch's own
    ``label_smoothing``. A ``target`` with a value for each logit keeps its shape, and one logit counts as two classes.

    Args:
        logits: Class scores ``(N, C, ...)``. Only their shape, type and device are used.
        target: Integer class indices ``(N, ...)``, or for each logit a probability or a label of 0 or 1.
        smoothing: The probability to spread, from 0 to 1.
        ignore_index: The label that is not scored.
    """
    _check_smoothing(smoothing)
    if not _all_scored(logits, target, ignore_index):
        targets = Targets(1, (target,), smoothing=smoothing, ignore_index=ignore_index)
        soft = targets.soft(logits)
        if target.is_cpu and soft.numel() > target.numel():
            _warn_of_strays(target[targets.valid(target) & ~targets.valid(target, logits.shape[1])], logits.shape[1])
        return soft
    spread, dtype = smoothing / logits.shape[1], torch.promote_types(logits.dtype, torch.float32)
    return torch.full(logits.shape, spread, dtype=dtype).scatter_(1, target.unsqueeze(1), 1 - smoothing + spread)


class LabelSmoothing(Algorithm):
    """Smooths the targets that the loss sees, after any mixing. Metrics keep the true labels.

    Args:
        smoothing: The probability to spread evenly over the classes, from 0 to 1.
        target_key: The batch's field that holds the labels.
    """

    events = (Event.BEFORE_TRAIN_BATCH,)
    phase = Phase.SMOOTH
    search_space = {"smoothing": Range(0.0, 0.3)}

    def __init__(self, smoothing: float = 0.1, target_key: Key = 1) -> None:
        _check_smoothing(smoothing)
        self.smoothing, self.target_key = smoothing, target_key

    @classmethod
    def applies_to(cls, model: nn.Module, batch: Any) -> bool:
        """Whether the batch is inputs and class indices, for a loss that takes soft targets."""
        try:
            inputs, labels = get_field(batch, 0), get_field(batch, 1)
        except KeyError:
            return False
        if not (isinstance(inputs, Tensor) and isinstance(labels, Tensor)) or inputs.shape == labels.shape:
            return False  # in a batch of tokens the second field is a mask or more tokens
        return not labels.is_floating_point() and not getattr(model, "needs_class_indices", False)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Smooth the batch's targets."""
        state.targets = state.get_targets(self.target_key).smooth(self.smoothing)


def _all_scored(logits: Tensor, target: Tensor, ignore_index: int) -> bool:
    """Whether each row has one label that counts. That saves most of the work, and is free to find out on the host."""
    if not (target.is_cpu and logits.is_cpu and target.dtype == torch.int64 and logits.ndim == 2):
        return False
    if target.shape != logits.shape[:1] or logits.shape[1] < 2 or not target.numel():
        return False
    low, high = map(int, target.aminmax())
    return low >= 0 and high < logits.shape[1] and not low <= ignore_index <= high


def _warn_of_strays(strays: Tensor, classes: int) -> None:
    if len(strays):
        warnings.warn(
            f"The label {int(strays.min())} is none of the {classes} classes, which count from 0, and is not scored. "
            "Correct the labels, or pass it as ignore_index.",
            stacklevel=3,
        )


def _check_smoothing(smoothing: float) -> None:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing must be between 0 and 1, not {smoothing}.")


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the method for a new classifier whose loss is the plain cross entropy."""
    if situation.is_pretrained or situation.task != "multiclass":
        return []
    if "algorithms.LabelSmoothing" not in settings and not _has_plain_cross_entropy(situation):
        return []
    reason = "Smooth the labels. That raises the accuracy, and also the validation loss."
    return [Advice(reason, {"algorithms.LabelSmoothing": {}})]


def _has_plain_cross_entropy(situation: Situation) -> bool:
    model: Any = situation.model
    if not LabelSmoothing.applies_to(model, batch := situation.batch):
        return False
    logits, labels = situation.outputs_of(batch), get_field(batch, 1)
    if not (isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 2):
        return False
    logits = 3 * torch.randn_like(logits)  # an untrained model's are so alike that most losses agree
    try:
        with torch.no_grad():
            return all(
                bool(torch.isclose(model.loss(logits, replace_field(batch, 1, one)), F.cross_entropy(logits, one)))
                for one in (labels, smooth_labels(logits, labels))
            )
    except Exception:  # it takes no soft targets, or returns several losses
        return False
