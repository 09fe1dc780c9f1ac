"""What the hook ``recommend`` is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Situation:
    """A model and its data, for which a run is being planned. A rule leaves all of it as it is.

    Attributes:
        model: The model.
        batch: A training batch of samples from all over the data.
        samples: The number of training samples.
        task: ``'multiclass'``, ``'binary'``, ``'multilabel'``, ``'regression'``, or ``'language'`` for a model that
            predicts tokens.
        is_pretrained: Whether all but the model's head has been trained before.
        is_embedding_model: Whether it was published to give features as it is, with no head for any task.
        device: The type of the device, such as ``'cpu'`` or ``'cuda'``.
        budget: The seconds that the run may take, or ``None`` for as few as reach a good result.
        time_forward: Returns the seconds that a forward pass over all samples would take, from a few batches.
    """

    model: nn.Module
    batch: Any
    samples: int
    task: str = "multiclass"
    is_pretrained: bool
    is_embedding_model: bool
    device: str
    budget: float | None
    time_forward: Callable[[], float]


@dataclass(frozen=True)
class Advice:
    """Settings that a rule recommends.

    Attributes:
        reason: What they do and why they suit, in a sentence for the user.
        settings: Values by recipe key, as in ``{"algorithms.MixUp": {"alpha": 0.2}, "trainer.max_duration": "2ep"}``.
    """

    reason: str
    settings: Mapping[str, Any]
