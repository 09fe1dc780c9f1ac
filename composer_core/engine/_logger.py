"""The Logger, which hands what a run reports to its destinations."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from composer_core.basics.file_helpers import format_name
from composer_core.basics.iter_helpers import ensure_tuple
from composer_core.engine.state import State


class Logger:
    """Hands records to every ``LoggerDestination``. A record without a ``step`` gets the number of batches done."""

    def __init__(self, state: State, destinations: Any = None) -> None:
        self._state = state
        self.destinations: tuple[Any, ...] = ensure_tuple(destinations)

    def wants_batch(self) -> bool:
        """Whether any destination wants the batch that just finished."""
        return any([destination.wants_batch(self._state) for destination in self.destinations])  # noqa: C419 (ask all)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers or tensors by name."""
        if self.destinations:
            on_host = {name: _to_host(value) for name, value in metrics.items()}
            for destination in self.destinations:
                destination.log_metrics(dict(on_host), self._step(step))

    def log_hyperparameters(self, parameters: Mapping[str, Any]) -> None:
        """Log settings by name."""
        for destination in self.destinations:
            destination.log_hyperparameters(dict(parameters))

    def log_traces(self, traces: Mapping[str, Any]) -> None:
        """Log which algorithms ran."""
        for destination in self.destinations:
            destination.log_traces(dict(traces))

    def log_table(
        self, columns: list[str], rows: list[list[Any]], name: str = "Table", step: int | None = None
    ) -> None:
        """Log a table."""
        for destination in self.destinations:
            destination.log_table(columns, rows, name, self._step(step))

    def log_images(
        self,
        images: Any,
        name: str = "Images",
        channels_last: bool = False,
        step: int | None = None,
        masks: dict[str, Any] | None = None,
        mask_class_labels: dict[int, str] | None = None,
        use_table: bool = True,
    ) -> None:
        """Log one image or a batch or list of them."""
        for destination in self.destinations:
            destination.log_images(images, name, channels_last, self._step(step), masks, mask_class_labels, use_table)

    def upload_file(self, remote_file_name: str, file_path: Path | str, *, overwrite: bool = False) -> None:
        """Send a local file to the destinations that keep files. Its name may be a template of ``format_name``."""
        name = format_name(remote_file_name, self._state.run_name, self._state.timestamp)
        for destination in self.destinations:
            destination.upload_file(self._state, name, Path(file_path), overwrite=overwrite)

    def _step(self, step: int | None) -> int:
        return int(self._state.timestamp.batch if step is None else step)


def _to_host(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.numel() == 1 else value.detach().cpu()
