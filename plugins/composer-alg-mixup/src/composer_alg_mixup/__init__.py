"""MixUp (Zhang et al., 2018): train on blends of pairs of samples, and of their labels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import Key, tensors_in
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.state import State
from composer_image_ops import host_random, in_dtype, random_pairing, take_rows, warn_of_other_views

__all__ = ["MixUp", "mixup_batch"]


def mixup_batch(
    input: Tensor,
    target: Tensor,
    mixing: float | None = None,
    alpha: float = 0.2,
    indices: Tensor | None = None,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, float]:
    """Return ``(1 - mixing) * input + mixing * input[indices]``, ``target[indices]`` and ``mixing``.

    Train on ``(1 - mixing) * loss(outputs, target) + mixing * loss(outputs, permuted_target)``.

    Args:
        input: Samples ``(N, ...)``, as floats or ``uint8``.
        target: Their labels ``(N, ...)``.
        mixing: The partner's share. By default it is drawn from Beta(alpha, alpha) and folded to at most a half.
        alpha: Larger values mix more, and 0 mixes nothing.
        indices: Each sample's partner. By default a random permutation.
        generator: A CPU generator to draw from, instead of torch's global one.
    """
    _check_alpha(alpha)
    _check_samples(input, target)
    if mixing is None:
        mixing = _draw_mixing(alpha, generator)
    elif not 0 <= mixing <= 1:
        raise ValueError(f"mixing must be between 0 and 1, not {mixing}.")
    indices = random_pairing(len(input), indices, generator)
    return _blend(input, indices, mixing), take_rows(target, indices), mixing


class MixUp(Algorithm):
    """Blends each training sample, and its target, with another of the same batch.

    Args:
        alpha: The partner's share is drawn from Beta(alpha, alpha). Larger values mix more, and 0 mixes nothing.
        interpolate_loss: Call the loss once for each set of labels, instead of once on soft targets.
        input_key: The batch's field that holds the samples.
        target_key: The batch's field that holds the labels.
    """

    events = (Event.BEFORE_TRAIN_BATCH,)
    phase = Phase.MIX
    search_space = {"alpha": Range(0.05, 1.0, log=True)}

    def __init__(
        self, alpha: float = 0.2, interpolate_loss: bool = False, input_key: Key = 0, target_key: Key = 1
    ) -> None:
        _check_alpha(alpha)
        self.alpha, self.interpolate_loss = alpha, interpolate_loss
        self.input_key, self.target_key = input_key, target_key

    @classmethod
    def applies_to(cls, model: torch.nn.Module, batch: Any) -> bool:
        """Whether the batch has inputs that can be blended, and labels."""
        tensors = list(tensors_in(batch))
        return len(tensors) > 1 and _can_blend(tensors[0])

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Blend the batch's inputs and targets."""
        inputs, targets = state.batch_get_item(self.input_key), state.get_targets(self.target_key)
        _check_samples(inputs, targets.labels[0])
        warn_of_other_views(self, state.batch, inputs, "Join them in one field.", state.batch_get_item(self.target_key))
        generator = self.generator(state)
        mixing = _draw_mixing(self.alpha, generator)
        partners = random_pairing(len(inputs), None, generator).to(inputs.device, non_blocking=True)
        state.batch_set_item(self.input_key, _blend(inputs, partners, mixing))
        state.targets = targets.mix(partners, mixing, self.interpolate_loss)


def _draw_mixing(alpha: float, generator: torch.Generator | None) -> float:
    share = host_random(generator).beta(alpha, alpha) if alpha else 0.0
    return min(share, 1 - share)  # a sample stays mostly itself, so metrics on its own label keep their meaning


def _blend(inputs: Tensor, partners: Tensor, mixing: float) -> Tensor:
    others = take_rows(inputs, partners)
    if inputs.is_floating_point():
        return others.lerp_(inputs, 1 - mixing)
    return in_dtype(others.float().lerp_(inputs.float(), 1 - mixing), inputs.dtype)


def _can_blend(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and (inputs.is_floating_point() or inputs.dtype == torch.uint8)


def _check_samples(inputs: Any, labels: Tensor) -> None:
    if not _can_blend(inputs):
        found = getattr(inputs, "dtype", type(inputs).__name__)
        raise TypeError(f"MixUp blends tensors of floats or uint8 pixels, not {found}. Check input_key.")
    if len(inputs) != len(labels):
        raise ValueError(f"MixUp got {len(inputs)} samples but {len(labels)} labels.")


def _check_alpha(alpha: float) -> None:
    if not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be zero or a positive number, not {alpha}.")
