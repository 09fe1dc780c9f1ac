"""Following the best evaluation score."""

from __future__ import annotations

import math

from composer_core.engine.state import State


class BestScore:
    """The best score so far in one evaluation metric."""

    def __init__(self, metric: str | None, mode: str | None) -> None:
        if mode not in (None, "max", "min") or (mode and not metric):
            raise ValueError(f"The best checkpoint's mode is 'max' or 'min', and needs a metric; got {mode!r}.")
        self._metric, self._mode = metric, mode
        self._key: tuple[str, str] | None = None
        self._improved_at: int | None = None
        self.score: float | None = None

    def check(self, state: State) -> None:
        if self._metric is None:
            return
        known = {f"{label}/{name}": (label, name) for label, named in state.eval_metrics.items() for name in named}
        wanted = self._metric.removeprefix("metrics/")
        matches = [key for path, key in known.items() if wanted in (path, key[1])]
        if len(matches) != 1:
            raise ValueError(f"To keep the best checkpoint, name one evaluation metric of {list(known)}: {wanted!r}.")
        label, name = self._key = matches[0]
        higher_is_better = getattr(state.eval_metrics[label][name], "higher_is_better", None)
        if self._mode is None and higher_is_better is None:
            raise ValueError(f"{name} does not say whether higher is better. Pass save_best_mode='max' or 'min'.")
        self._mode = self._mode or ("max" if higher_is_better else "min")

    def observe(self, state: State) -> None:
        if self._key is None or state.dataloader_label != self._key[0] or self._key[1] not in state.eval_metric_values:
            return
        score, sign = float(state.eval_metric_values[self._key[1]]), 1 if self._mode == "max" else -1
        if not math.isnan(score) and (self.score is None or sign * score > sign * self.score):
            self.score, self._improved_at = score, int(state.timestamp.batch)

    def take_improvement(self, batch: int) -> bool:
        improved_at, self._improved_at = self._improved_at, None
        return improved_at == batch
