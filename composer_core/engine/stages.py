"""What the stages of the loop pass to each other. ``hookspecs.StageHooks`` lists the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from composer_core.engine._microbatch import Microbatch

__all__ = ["BatchPlan", "Microbatch", "Update", "UpdateSteps"]


@dataclass(frozen=True)
class BatchPlan:
    """The part of an epoch whose batches are wanted.

    Attributes:
        epoch: The epoch.
        start: How many of its samples come before that part.
        batch_size: The loader's batch size, over all ranks.
        dataset_size: The number of samples to choose from.
        seed: A seed that follows from the run's, ``epoch`` and ``start``, and is the same on all ranks.
    """

    epoch: int
    start: int
    batch_size: int
    dataset_size: int
    seed: int

    def batches_of(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """Return an order of samples as batches of the loader's size."""
        return [indices[first : first + self.batch_size] for first in range(0, len(indices), self.batch_size)]


@dataclass(slots=True)
class Update:
    """One gradient and the optimizers' step on it. Derive another with ``dataclasses.replace``.

    Attributes:
        microbatch: Its samples. The Trainer splits them further if they do not fit in one pass.
        names: Which keys of ``Trainer(optimizers={...})`` take part, each optimizer with the loss of its name.
            ``None`` means all optimizers.
        repeatable: Whether its gradients may be recomputed, which costs a copy of the buffers and the random state.
    """

    microbatch: Microbatch
    names: tuple[str, ...] | None = None
    repeatable: bool = False


class UpdateSteps(Protocol):
    """The parts of the default ``run_update``, which look after microbatches, precision, ranks and events."""

    def compute_gradients(self, update: Update) -> dict[str, Tensor]:
        """Leave the update's gradient on the parameters, and return its losses by name, with their ``total``."""

    def recompute_gradients(self) -> None:
        """Replace the gradients of a repeatable update by those at the present weights, leaving no other trace."""

    def apply_gradients(self) -> None:
        """Run ``AFTER_TRAIN_BATCH``, and step the update's optimizers unless it is skipped."""
