"""Following the best evaluation score."""

from __future__ import annotations

import math
from typing import Any

from composer_core.basics._messages import warn
from composer_core.engine.state import State


class BestScore:
    """The best score so far in one evaluation metric, or in one entry of a metric that gives a dict."""

    def __init__(self, metric: str | None, mode: str | None) -> None:
        if mode not in (None, "max", "min") or (mode and not metric):
            raise ValueError(f"The best checkpoint's mode is 'max' or 'min', and needs a metric; got {mode!r}.")
        self.metric, self._mode = metric, mode
        self._key: tuple[str, str] | None = None
        self._improved_at: int | None = None
        self._has_warned = False
        self.score: float | None = None

    def check(self, state: State) -> None:
        if self.metric is None:
            return
        known = [(label, name) for label, named in state.eval_metrics.items() for name in named]
        wanted = self.metric.removeprefix("metrics/")
        readings = [(one, key) for one in known for key in {wanted, wanted.removeprefix(f"{one[0]}/")}]
        matches = [(one, key) for one, key in readings if key == one[1]]
        matches = matches or [(one, key) for one, key in readings if key.startswith(f"{one[1]}/")]
        if len(matches) != 1:
            names = [f"{label}/{name}" for label, name in known]
            raise ValueError(f"To keep the best checkpoint, name one evaluation metric of {names}: {wanted!r}.")
        (label, name), key = matches[0]
        self._key = label, key
        higher_is_better = getattr(state.eval_metrics[label][name], "higher_is_better", None)
        if self._mode is None and higher_is_better is None:
            raise ValueError(f"{name} does not say whether higher is better. Pass save_best_mode='max' or 'min'.")
        self._mode = self._mode or ("max" if higher_is_better else "min")

    def recall(self, contents: dict[str, Any]) -> None:
        """Take the score of the best file itself, which may be later than the checkpoint that the run resumed from."""
        if not contents:
            self.score = None
        elif self._key is not None:
            scores = contents.get("scores") or contents["state"].get("eval_metric_values", {})
            score = scores.get(self._key[0], {}).get(self._key[1])
            self.score = float(score) if isinstance(score, (int, float)) and not math.isnan(score) else self.score

    def observe(self, state: State) -> None:
        if self._key is None or state.dataloader_label != self._key[0]:
            return
        value = state.eval_metric_values.get(self._key[1])
        if value is None or math.prod(getattr(value, "shape", ())) != 1:
            self._warn_of_no_number(state)
            return
        score, sign = float(value), 1 if self._mode == "max" else -1
        if not math.isnan(score) and (self.score is None or sign * score > sign * self.score):
            self.score, self._improved_at = score, int(state.timestamp.batch)

    def _warn_of_no_number(self, state: State) -> None:
        if not self._has_warned:
            warn(
                f"No best checkpoint is kept, because {self.metric!r} is not one number. Set save_best_metric to a "
                f"single number among {list(state.eval_metric_values)}."
            )
        self._has_warned = True

    def take_improvement(self, batch: int) -> bool:
        improved_at, self._improved_at = self._improved_at, None
        return improved_at == batch
