"""Schedulers that are stepped: which of them the Trainer can drive, and whether they are sized for this run."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from composer_core.basics._messages import warn
from composer_core.basics._plain import describe
from composer_core.basics.time import TimeUnit
from composer_core.engine.state import State

_SIZES_IN_BATCHES = ("total_steps", "total_size", "num_training_steps", "num_warmup_steps", "num_decay_steps")
_SIZES = ("T_max", "T_0", "total_iters", "step_size", "milestones", "_milestones")


class Counted:
    """Steps a scheduler that is told its position, with ``step(epoch)`` and ``step_update(updates)``."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.optimizer, self._count = scheduler, scheduler.optimizer, 0
        self.every_batch = not getattr(scheduler, "t_in_epochs", True)

    def step(self) -> None:
        self._count += 1
        (self.scheduler.step_update if self.every_batch else self.scheduler.step)(self._count)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "settings": describe(self.scheduler.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]


def sort_schedulers(state: State, schedulers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the schedulers that are stepped, and the schedules that are read. Refuse anything else."""
    stepped, schedules = [], []
    for one in schedulers:
        if _needs_metric(one):
            raise ValueError(f"{type(one).__name__} needs a metric at each step. Step it from a callback's eval_end.")
        if isinstance(one, LRScheduler) or (hasattr(one, "step_update") and hasattr(one, "optimizer")):
            if one.optimizer not in state.optimizers:
                raise ValueError(f"The optimizer of {type(one).__name__} is not in the Trainer's optimizers=.")
            stepped.append(one if isinstance(one, LRScheduler) else Counted(one))
        elif callable(one) and not isinstance(one, type):
            schedules.append(one)
        else:
            raise TypeError(f"{one!r} is not a scheduler. Pass a torch scheduler or a function of the state.")
    if stepped and schedules:
        raise ValueError("A torch scheduler and a Composer schedule would overwrite each other's rates. Use one kind.")
    if schedules and any(group.get("lr") is None for one in state.optimizers for group in one.param_groups):
        raise ValueError("A schedule multiplies the learning rate, and an optimizer has none. Give it lr=.")
    return stepped, schedules


def _needs_metric(scheduler: Any) -> bool:
    if isinstance(scheduler, type) or not hasattr(scheduler, "optimizer") or not hasattr(scheduler, "step"):
        return False
    return "metrics" in inspect.signature(scheduler.step).parameters or _needs_metric(
        getattr(scheduler, "lr_scheduler", None)
    )


def steps_every_batch(stepped: Sequence[Any], asked: bool | None) -> bool:
    """Whether the schedulers follow batches and not epochs. One that knows its unit decides."""
    units = {one.every_batch if isinstance(one, Counted) else bool(asked) for one in stepped}
    if len(units | ({asked} - {None})) > 1:
        raise ValueError(
            "The schedulers and step_schedulers_every_batch disagree on stepping by batches or by epochs. Set "
            "t_in_epochs to match."
        )
    return True in units


def warn_of_size(state: State, scheduler: Any, asked: bool | None) -> None:
    """Warn if a torch scheduler counts in batches and would move once an epoch, or will run out of steps."""
    epochs, batches = (_length(state, unit) for unit in (TimeUnit.EPOCH, TimeUnit.BATCH))
    if asked is None and (size := _size_in_batches(scheduler, epochs, batches)):
        warn(
            f"{type(scheduler).__name__} is sized for {size:g} steps, which look like batches, but it is stepped once "
            "an epoch. Pass step_schedulers_every_batch=True, or False if epochs are meant."
        )
    steps = batches if asked else epochs
    if steps and not state.timestamp.batch and steps > getattr(scheduler, "total_steps", math.inf):
        warn(
            f"{type(scheduler).__name__} fails after its {scheduler.total_steps} steps, and this run makes "
            f"{steps:g}. Raise its total_steps."
        )


def _length(state: State, unit: TimeUnit) -> float | None:
    try:
        return state.convert("1dur", unit) / state.scale_schedule_ratio
    except ValueError:
        return None


def _size_in_batches(scheduler: Any, epochs: float | None, batches: float | None) -> float | None:
    for name, size in _sizes(scheduler):
        if size <= math.ceil(epochs or 1):
            continue
        # Any other size may be in epochs, of a run that was cut short or goes on in another fit.
        if name in _SIZES_IN_BATCHES or size == batches or 2 * (epochs or 1) < size <= (batches or 0):
            return size
    return None


def _sizes(scheduler: Any) -> Iterator[tuple[str, float]]:
    partials = [getattr(function, "keywords", {}) for function in getattr(scheduler, "lr_lambdas", ())]
    for settings in (vars(scheduler), *partials):
        for name in (*_SIZES_IN_BATCHES, *_SIZES):
            size = settings.get(name)
            size = min(size, default=None) if isinstance(size, (list, tuple, dict)) else size
            if isinstance(size, (int, float)):
                yield name, size
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _sizes(inner)
