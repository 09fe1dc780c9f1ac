"""Noticing that a run has diverged, at moments rare enough to read from the device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.basics import dist
from composer_core.basics._messages import warn
from composer_core.engine.state import State

_BATCHES_BETWEEN_LOOKS = 100
_SKIPS_THAT_ARE_NO_ACCIDENT = 3


def divergence(state: State) -> str | None:
    """Say how a run has diverged, or return ``None``. This reads from the device, and every rank must call it."""
    if state.device.torch_device.type == "meta":
        return None
    largest = [weight.max().float().to(state.device.torch_device) for weight in _trained_weights(state.model)]
    has_bad_weight = bool(largest) and not float(torch.stack(largest).max()) < math.inf  # -inf is a mask's value
    # A loss of NaN with sound weights comes from a batch with nothing to score, or from an update that was skipped.
    has_overflowed = not state.update_skipped and math.isinf(state.losses.get("total", 0.0))
    has_bad_loss = has_overflowed or state._bad_losses_in_a_row >= _SKIPS_THAT_ARE_NO_ACCIDENT
    bad_weights, bad_losses = dist.vote([has_bad_weight, has_bad_loss])
    if not (bad_weights or bad_losses):
        return None
    return (
        f"The run has diverged: at batch {int(state.timestamp.batch)} its "
        f"{'weights are' if bad_weights else 'loss is'} NaN or infinite. Lower the learning rate, clip the gradients "
        "or check the data. nonfinite_policy='stop' finds the first bad batch."
    )


def _trained_weights(model: nn.Module) -> Iterator[Tensor]:
    for parameter in model.parameters():
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            weight: Any = parameter.detach()
            weight = weight.to_local() if hasattr(weight, "to_local") else weight  # this rank's part of a sharded one
            is_plain = weight.layout == torch.strided and weight.is_floating_point() and weight.element_size() > 1
            if is_plain and weight.numel() and not weight.is_meta:
                yield weight


class DivergenceWarner:
    """Warns once in a Trainer's life."""

    def __init__(self, state: State) -> None:
        self._state, self._looked_at, self._has_warned = state, 0, False

    def after_epoch(self) -> None:
        """Look, unless the epochs are so short that it would slow the run."""
        if abs(int(self._state.timestamp.batch) - self._looked_at) >= _BATCHES_BETWEEN_LOOKS:
            self.look()

    def look(self) -> None:
        """Warn if the run has diverged."""
        self._looked_at = int(self._state.timestamp.batch)
        if not self._has_warned and (message := divergence(self._state)) is not None:
            self._has_warned = True
            warn(message)
