"""A labelled evaluation set, with its metrics and its interval."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from composer_core.basics.data_spec import DataSpec, ensure_data_spec
from composer_core.engine.interval import Interval, IntervalLike


class Evaluator:
    """One evaluation set. Its results are logged as ``metrics/<label>/<name>``.

    Args:
        label: Its name.
        dataloader: Its batches.
        metric_names: Regular expressions that choose among the model's metrics, in any case. Defaults to all.
        subset_num_batches: Use only this many batches. Defaults to the Trainer's ``eval_subset_num_batches``.
        eval_interval: How often it runs during a fit. Defaults to the Trainer's.
        device_eval_microbatch_size: Run the model on at most this many samples at once, or ``'auto'``.
    """

    def __init__(
        self,
        label: str,
        dataloader: DataSpec | Iterable[Any] | dict[str, Any],
        metric_names: Sequence[str] | None = None,
        subset_num_batches: int | None = None,
        eval_interval: IntervalLike | None = None,
        device_eval_microbatch_size: int | str | None = None,
    ) -> None:
        self.label = label
        self.dataloader = ensure_data_spec(dataloader)
        self.metric_names = [metric_names] if isinstance(metric_names, str) else metric_names
        self.subset_num_batches = subset_num_batches
        self.eval_interval = eval_interval
        self.device_eval_microbatch_size = device_eval_microbatch_size
        if eval_interval is not None:
            Interval(eval_interval)  # a bad one is refused where it was written


def ensure_evaluator(evaluator: Any, default_metric_names: Sequence[str] | None = None) -> Evaluator:
    """Return an Evaluator as it is, and any other dataloader as an Evaluator labelled ``eval``."""
    return evaluator if isinstance(evaluator, Evaluator) else Evaluator("eval", evaluator, default_metric_names)
