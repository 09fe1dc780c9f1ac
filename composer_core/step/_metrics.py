"""A dataloader's own copies of the model's metrics."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from composer_core.engine.model import MetricSpec
from composer_core.engine.state import State


class MetricSet:
    """The metrics of one dataloader, on the device.

    Args:
        state: The run.
        is_train: Which of the model's metrics to take.
        patterns: Take only those whose names start with a match of one of these.
    """

    def __init__(self, state: State, is_train: bool, patterns: Sequence[str] | None = None) -> None:
        offered = dict((state.model.get_metrics(is_train=is_train) or {}).items())
        for pattern in patterns or ():
            if not any(re.match(pattern, name, re.IGNORECASE) for name in offered):
                raise ValueError(f"No metric matches {pattern!r} in metric_names. The model has {list(offered)}.")
        self._state = state
        self.metrics: dict[str, Any] = {}
        self.shared: set[str] = set()
        for name, item in offered.items():
            if patterns is None or any(re.match(pattern, name, re.IGNORECASE) for pattern in patterns):
                spec = item if isinstance(item, MetricSpec) else MetricSpec(item)
                metric = spec.metric if spec.share else copy.deepcopy(spec.metric)
                self.metrics[name] = metric.to(state.device.torch_device)
                if state.parallelism.data_group is not None:
                    metric.process_group = state.parallelism.data_group
                self.shared |= {name} if spec.share else set()

    def reset(self, keep_shared: bool = False) -> None:
        for name, metric in self.metrics.items():
            if not (keep_shared and name in self.shared):
                metric.reset()

    @torch.no_grad()
    def update(self, batch: Any, outputs: Any) -> None:
        results = [self._state.model.update_metric(batch, outputs, metric) for metric in self.metrics.values()]
        self._state.metric_outputs = {key: one[key] for one in results if isinstance(one, Mapping) for key in one}

    def compute(self, *, across_ranks: bool) -> dict[str, Any]:
        """Return the results by name. A metric that gives a dict adds an entry for each of its keys."""
        results: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            syncs = getattr(metric, "_to_sync", False)
            metric._to_sync = syncs and across_ranks  # torchmetrics has no public switch after construction
            try:
                value = metric.compute()
            finally:
                metric._to_sync = syncs
            results.update(
                {f"{name}/{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {name: value}
            )
        return results
