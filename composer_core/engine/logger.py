"""The Logger, which hands what a run reports to its destinations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from composer_core.callback import Callback
from composer_core.file_helpers import format_name
from composer_core.iter_helpers import ensure_tuple
from composer_core.serializable import Serializable

if TYPE_CHECKING:
    from composer_core.state import State


class LoggerDestination(Callback):
    """Somewhere that logs go. Override the methods for the kinds of record that it can hold."""

    def wants_batch(self, state: State) -> bool:
        """Whether the batch that just finished should be logged; the clock does not count it yet.

        Its loss and training metrics are computed, and read from the device, only if some destination says yes.
        """
        return True

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """Record numbers by name. Tensors of one element arrive as Python numbers, larger ones on the CPU."""

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        """Record settings by name."""

    def log_traces(self, traces: dict[str, Any]) -> None:
        """Record which algorithms ran."""

    def log_table(
        self, columns: list[str], rows: list[list[Any]], name: str = "Table", step: int | None = None
    ) -> None:
        """Record a table."""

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
        """Record one image or a batch or list of them, with optional segmentation masks by name."""

    def upload_file(self, state: State, remote_file_name: str, file_path: Path, *, overwrite: bool = False) -> None:
        """Keep a copy of a local file, which may change or vanish once this returns."""


class Logger:
    """Hands records to every destination. A record without a ``step`` gets the number of batches done."""

    def __init__(
        self, state: State, destinations: LoggerDestination | Sequence[LoggerDestination] | None = None
    ) -> None:
        self._state = state
        self.destinations: tuple[LoggerDestination, ...] = ensure_tuple(destinations)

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


class LogsChanges(Serializable):
    """A base for a method that logs its settings when they change. A resumed run logs what an unbroken one does."""

    _logged: Mapping[str, float] = MappingProxyType({})

    def log_changes(self, state: State, logger: Logger, prefix: str, **values: float) -> None:
        """Log ``values`` under ``prefix`` at the first batch, and whenever one differs from the last call's."""
        if values != self._logged or state.timestamp.batch == 0:
            self._logged = values
            logger.log_metrics({f"{prefix}/{name}": value for name, value in values.items()})

    def state_dict(self) -> dict[str, Any]:
        """Return what was logged last."""
        return {"logged": dict(self._logged)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore it."""
        self._logged = state.get("logged", {})
