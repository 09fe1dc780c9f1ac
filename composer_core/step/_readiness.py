"""Getting other libraries' optimizers ready for the first step, or saying why they cannot be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from composer_core.basics._messages import warn
from composer_core.engine.algorithm import Phase
from composer_core.engine.state import State


def ready_optimizers(state: State, take_closures: Sequence[Optimizer]) -> None:
    """Switch those that have modes to training, and report what the step cannot do for one."""
    optimizers: Sequence[Any] = state.optimizers
    for optimizer in optimizers:
        if getattr(optimizer, "is_second_order", False):
            raise ValueError(
                f"{type(optimizer).__name__} differentiates the gradients, and the Trainer's backward pass keeps no "
                "graph for that. Use a first-order optimizer, or LBFGS."
            )
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
            optimizer.train()
    editors = [type(one).__name__ for one in state.algorithms if one.phase in (Phase.GRADIENT, Phase.CLIP)]
    if take_closures and editors:
        warn(
            f"{type(take_closures[0]).__name__} computes its own gradients within its step, so what {editors[0]} does "
            "to them has no effect on it. Leave out one of the two."
        )
