"""Setting the learning rates, from schedules of the clock or from torch's schedulers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from composer_core.basics._plain import describe
from composer_core.basics.serializable import Serializable
from composer_core.engine.schedule import bind_schedule
from composer_core.engine.state import State

_SCHEDULED = ("lr", "initial_lr", "momentum", "betas")  # what torch's schedulers write


class Schedules(Serializable):
    """The run's schedulers. By default a schedule is read at every batch, and a torch scheduler steps every epoch."""

    def __init__(self, state: State, schedulers: Sequence[Any], every_batch: bool | None) -> None:
        self._state = state
        self._torch = [scheduler for scheduler in schedulers if isinstance(scheduler, LRScheduler)]
        self._pure = [scheduler for scheduler in schedulers if not isinstance(scheduler, LRScheduler)]
        _check(state, self._torch, self._pure)
        self.schedulers, self.every_batch = list(schedulers), every_batch
        self._multipliers: list[Any] = []
        self._periods = self._steps = 0  # the batches or epochs that have passed, and the steps that they caused
        self._initial = describe([scheduler.state_dict() for scheduler in self._torch])
        self._initial_groups = self._torch_groups()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._state.optimizers for group in optimizer.param_groups]

    def begin_fit(self) -> None:
        """Read each schedule once, so that one that cannot be measured fails before the first step."""
        state = self._state
        self._multipliers = [bind_schedule(one, state, state.scale_schedule_ratio) for one in self._pure]
        self.before_batch()

    def before_batch(self) -> None:
        """Set this batch's rates."""
        if not self._multipliers:
            return
        state, now = self._state, self._state.timestamp
        if self.every_batch is False:
            counts = {
                unit: getattr(now, unit) - getattr(now, f"{unit}_in_epoch") for unit in ("batch", "sample", "token")
            }
            state.timestamp = now.copy(
                **counts, **{f"{unit}_in_epoch": 0 for unit in counts}, total_wct=now.total_wct - now.epoch_wct
            )
        try:
            factor = math.prod(multiplier() for multiplier in self._multipliers)
        finally:
            state.timestamp = now
        self._scale_rates(factor)

    def _scale_rates(self, factor: float) -> None:
        for group in self._groups():
            rate = group.setdefault("initial_lr", float(group["lr"])) * factor
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def after_batch(self) -> None:
        """Step the torch schedulers, if they follow batches."""
        if self._torch and self.every_batch:
            self._advance(self._periods + 1)

    def after_epoch(self) -> None:
        """Step the torch schedulers, if they follow epochs."""
        if self._torch and not self.every_batch:
            self._advance(self._periods + 1)

    def _advance(self, periods: int) -> None:
        # Stepping more or less often stretches any scheduler, whatever its settings are called.
        self._periods, due = periods, math.floor(periods / self._state.scale_schedule_ratio + 1e-9)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")  # after a skipped update, or in a replay
            while self._steps < due:
                self._steps += 1
                for scheduler in self._torch:
                    scheduler.step()

    def _torch_groups(self) -> list[dict[str, Any]]:
        groups = self._groups() if self._torch else []
        return [{k: v.clone() if isinstance(v, Tensor) else v for k, v in g.items() if k in _SCHEDULED} for g in groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "periods": self._periods,
            "steps": self._steps,
            "initial": self._initial,
            "any": bool(self.schedulers),
            "states": [scheduler.state_dict() for scheduler in self._torch],
            "groups": self._torch_groups(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the same schedulers, or run changed ones up to the saved position."""
        if state.get("any") and not self.schedulers:  # or the rate would stay where the old schedule left it
            self._scale_rates(1.0)
        unchanged = _without_rates(state["initial"]) == _without_rates(self._initial)
        for group, values in zip(self._groups(), state["groups"] if unchanged else self._initial_groups, strict=False):
            group.update(values)
        if unchanged:
            self._periods, self._steps = state["periods"], state["steps"]
            for scheduler, saved in zip(self._torch, state["states"], strict=True):
                scheduler.load_state_dict(saved)
        elif self._torch:
            now = self._state.timestamp
            self._advance(state["periods"] if state["states"] else int(now.batch if self.every_batch else now.epoch))


def _without_rates(saved: Any) -> Any:
    """Return schedulers' settings alone. One built after a checkpoint was loaded starts from the restored rates."""
    if isinstance(saved, dict):
        return {key: _without_rates(value) for key, value in saved.items() if key != "_last_lr"}
    return [_without_rates(item) for item in saved] if isinstance(saved, list) else saved


def _check(state: State, torch_schedulers: Sequence[LRScheduler], schedules: Sequence[Any]) -> None:
    for schedule in schedules:
        if isinstance(schedule, type) or not callable(schedule):
            raise TypeError(f"{schedule!r} is not a scheduler. Pass a torch scheduler or a function of the state.")
    for scheduler in torch_schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau needs a metric at each step. Step it from a callback's eval_end.")
        if scheduler.optimizer not in state.optimizers:
            raise ValueError(f"The optimizer of {type(scheduler).__name__} is not in the Trainer's optimizers=.")
    if torch_schedulers and schedules:
        raise ValueError("A torch scheduler and a Composer schedule would overwrite each other's rates. Use one kind.")
