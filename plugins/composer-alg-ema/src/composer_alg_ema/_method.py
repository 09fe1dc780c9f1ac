"""The method that keeps the average and lends it to evaluation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from composer_alg_ema._average import check_smoothing, update_average
from composer_core.algorithm import Algorithm, Phase
from composer_core.event import Event
from composer_core.hookspecs import hookimpl
from composer_core.interval import Interval
from composer_core.logger import Logger
from composer_core.state import State
from composer_core.time import Time, TimeLike, TimeUnit
from composer_core.weights import lent, named_tensors

_NAME = "EMA"
_DEFAULT_HALF_LIFE = "1000ba"


class EMA(Algorithm):
    """Keeps a moving average of the weights, which evaluation, prediction and export use. Training is unchanged.

    Args:
        half_life: The time after which a set of weights counts half as much.
        smoothing: Instead of ``half_life``, the share of the average that each of its updates keeps.
        ema_start: When the average starts, as a copy of the weights.
        update_interval: The time between updates. By default an epoch if ``half_life`` is in epochs, else a batch.
    """

    events = (Event.AFTER_LOAD, Event.FIT_START, Event.BATCH_END, Event.EPOCH_END)
    phase = Phase.AVERAGE
    search_space = {"half_life": ["0.01dur", "0.03dur", "0.1dur"], "ema_start": ["0.5dur"]}

    def __init__(
        self,
        half_life: TimeLike | None = _DEFAULT_HALF_LIFE,
        smoothing: float | None = None,
        ema_start: TimeLike = "0.0dur",
        update_interval: TimeLike | None = None,
    ) -> None:
        if smoothing is not None:
            check_smoothing(smoothing)
        if half_life is None if smoothing is None else half_life not in (None, _DEFAULT_HALF_LIFE):
            raise ValueError("EMA takes either half_life or smoothing. Give exactly one of them.")
        self.half_life = None if half_life is None or smoothing is not None else Time.from_input(half_life)
        self.smoothing, self.ema_start = smoothing, Time.from_input(ema_start)
        by_epoch = self.half_life is not None and self.half_life.unit is TimeUnit.EPOCH
        default = "1ep" if by_epoch else "1ba"
        self.update_interval = Time.from_input(default if update_interval is None else update_interval)
        if self.half_life == 0 or self.update_interval == 0:
            raise ValueError("EMA's half_life and update_interval must be longer than zero.")
        self._interval = Interval(self.update_interval)
        self._clock: dict[str, float] = {}  # the readings at the last update, by unit
        self._average: dict[str, Tensor] = {}
        self._set_aside: dict[str, Tensor] = {}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Start the average or update it, when either is due."""
        if event is Event.AFTER_LOAD:
            self._average, self._set_aside = state.weight_sets.get(_NAME, {}), {}
            return
        if event is Event.FIT_START:
            self._begin_fit(state)
        if _NAME not in state.weight_sets:
            if state.reached(self.ema_start):
                self._average = state.weight_sets[_NAME] = {}
                self._update(state, 1.0)
        elif self._interval.due(state, event):
            is_skipped = event is Event.BATCH_END and state.update_skipped
            self._update(state, None if is_skipped else 1 - self._kept(state))

    @hookimpl
    def lend_weights(
        self, state: State, proceed: Callable[[], AbstractContextManager[Any]]
    ) -> AbstractContextManager[Any]:
        """Lend the average once it has started, unless ``state.eval_weights`` was set to something else."""
        return lent(state.model, state.weight_sets[_NAME]) if state.eval_weights == _NAME else proceed()

    def _begin_fit(self, state: State) -> None:
        self.get_training_model(state.model)
        self._interval.check(state)
        if self.half_life is not None:
            self._half_life(state)
        now = _readings(state)
        self._clock = {unit: min(then, now[unit]) for unit, then in self._clock.items()}  # after reset_time

    def _half_life(self, state: State) -> tuple[float, TimeUnit]:
        assert self.half_life is not None
        if self.half_life.unit is self.update_interval.unit is TimeUnit.EPOCH:  # needs no length of an epoch
            return self.half_life.value, TimeUnit.EPOCH
        return state.resolve(self.half_life)

    def _kept(self, state: State) -> float:
        if self.smoothing is not None:
            return self.smoothing
        amount, unit = self._half_life(state)
        return 0.5 ** ((state.elapsed(unit) - self._clock.get(unit.value, 0)) / amount)

    def _update(self, state: State, share: float | None) -> None:
        if share is not None:
            update_average(state.weight_sets[_NAME], state.model, share)
        state.eval_weights, self._clock = _NAME, _readings(state)

    @torch.no_grad()
    def get_ema_model(self, model: nn.Module) -> nn.Module:
        """Put the average into ``model`` and return it. :meth:`get_training_model`, or the next fit, undoes that."""
        if not self._average:
            raise RuntimeError(f"There is no average yet. It starts at {self.ema_start} of a fit.")
        own = named_tensors(model)
        self._set_aside = self._set_aside or {name: own[name].clone() for name in self._average}
        for name, tensor in self._average.items():
            own[name].copy_(tensor)
        return model

    @torch.no_grad()
    def get_training_model(self, model: nn.Module) -> nn.Module:
        """Give ``model`` its own weights back after :meth:`get_ema_model`, and return it."""
        own = named_tensors(model)
        for name, tensor in self._set_aside.items():
            own[name].copy_(tensor)
        self._set_aside = {}
        return model

    def state_dict(self) -> dict[str, Any]:
        """Return when the average was last updated. The average itself is saved with the state's weight sets."""
        return {"clock": self._clock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore :meth:`state_dict`."""
        self._clock = state["clock"]


def _readings(state: State) -> dict[str, float]:
    return {unit.value: state.elapsed(unit) for unit in TimeUnit if unit is not TimeUnit.DURATION}
