"""Log to MLflow."""

from __future__ import annotations

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException, get_tracking_uri
from mlflow.entities import Metric, Param, RunTag

from composer_core.file_helpers import is_url
from composer_logger_mlflow._choice import Choice
from composer_logger_support import BackgroundDestination, Record, Run, Sink, flatten, numbers, safe_path

__all__ = ["MLFlowLogger"]

_ID_TAG, _NAME_TAG = "composer.run_id", "mlflow.runName"


class MLFlowLogger(BackgroundDestination):
    """Logs to one MLflow run from rank zero. Images, tables and files become its artifacts.

    If a run is active, or ``MLFLOW_RUN_ID`` names one, it logs to that run and does not end it.

    Args:
        experiment_name: Made if it is new. Defaults to MLflow's own choice (``set_experiment``,
            ``MLFLOW_EXPERIMENT_NAME``, ``MLFLOW_EXPERIMENT_ID`` or a Databricks notebook's), or else ``composer``.
        run_name: Defaults to the Trainer's ``run_name``.
        tags: The run's tags.
        tracking_uri: A server or a store such as ``sqlite:///mlflow.db``. Defaults to MLflow's own choice.
        log_interval: Ask for the loss of every this many batches.
    """

    def __init__(
        self,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        *,
        log_interval: int = 1,
    ) -> None:
        super().__init__(log_interval)
        self.experiment_name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "composer")
        self._is_experiment_named = bool(experiment_name)
        self.run_name = run_name
        self.tags = {_key(name): str(value) for name, value in (tags or {}).items()}
        self.tracking_uri = None if tracking_uri is None else os.fspath(tracking_uri)

    def make_sink(self, run: Run, *, is_resumed: bool) -> Sink:
        """Build the client, which refuses a store that it cannot use."""
        uri = self.tracking_uri or get_tracking_uri()
        # The client's jitter comes from Python's global generator, which would change the run. It has no other switch.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        if not is_url(uri) or uri.startswith("file:"):
            MlflowClient(uri)  # a folder is refused at once, with MLflow's advice; a server may yet come up
        choice = Choice.of_user(uri, is_experiment_named=self._is_experiment_named)
        if choice.run and self._is_experiment_named:
            warnings.warn(
                f"MLFlowLogger logs to the run that is already started, even if it is not in {self.experiment_name!r}. "
                "Choose the experiment where you start the run, and leave out experiment_name.",
                stacklevel=2,
            )
        tags = {**self.tags, _ID_TAG: run.id, **({_NAME_TAG: self.run_name} if self.run_name else {})}
        return _MLflowSink(uri, choice, self.experiment_name, self.run_name or run.name, tags)


class _MLflowSink(Sink):
    """A metric's history cannot be cut back, so a resumed fit passes over the steps that the store has."""

    period = 5.0
    batch_size = 100

    def __init__(self, uri: str, choice: Choice, experiment: str, run_name: str, tags: dict[str, str]) -> None:
        self._uri, self._choice, self._experiment, self._run_name, self._tags = uri, choice, experiment, run_name, tags

    def connect(self) -> None:
        self._client = MlflowClient(self._uri)
        joined = self._join(self._choice.run) if self._choice.run else None
        run, self._is_ours = joined or self._open(), joined is None
        self._id, self._params = run.info.run_id, dict(run.data.params)
        is_continued = run.data.tags.get(_ID_TAG) == self._tags[_ID_TAG]  # or its steps are some other Trainer's
        self._stored_up_to = {metric.key: metric.step for metric in run.data.to_proto().metrics if is_continued}
        self._histories: dict[str, set[tuple[int, str]]] = {}

    def _join(self, run_id: str) -> Any:
        """Tag the user's run and return it as it was, or ``None`` if it is in another store than ours."""
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        self._client.log_batch(run_id, tags=[RunTag(*item) for item in self._tags.items()], synchronous=True)
        return run

    def _open(self) -> Any:
        """Return the run that this one continues, or a new one."""
        client, chosen = self._client, self._choice.experiment
        is_valid = self._experiment.startswith("/") or not re.match(r"databricks(:|$)", self._uri)
        if not (chosen or is_valid):
            raise ValueError("On Databricks, give experiment_name as an absolute path, such as /Users/you/project.")
        named = client.get_experiment_by_name(self._experiment) if is_valid else None
        experiment = chosen or (named.experiment_id if named else client.create_experiment(self._experiment))
        # A run that began in the named experiment stays there, whichever has been chosen since.
        places = {experiment, named.experiment_id if named else experiment}
        if earlier := client.search_runs(sorted(places), f"tags.`{_ID_TAG}` = '{self._tags[_ID_TAG]}'"):
            client.update_run(earlier[0].info.run_id, status="RUNNING")
            return earlier[0]
        return client.create_run(experiment, tags=self._tags, run_name=self._run_name)

    def write(self, records: Sequence[Record]) -> None:
        record = records[0]
        if record.kind == "hyperparameters":
            self._log_params({_key(name): str(value)[:6000] for name, value in flatten(record.data)})
        elif record.kind == "table":
            table = {"columns": record.data["columns"], "data": record.data["rows"]}
            self._client.log_text(self._id, json.dumps(table), f"{record.path}.json")
        elif record.kind in ("images", "file"):
            self._log_artifacts(record)
        else:
            self._client.log_batch(self._id, metrics=list(self._metrics(records)), synchronous=True)

    def disconnect(self) -> None:
        if self._is_ours:
            self._client.set_terminated(self._id)

    def is_refusal(self, error: Exception) -> bool:
        is_invalid = isinstance(error, MlflowException) and error.error_code == "INVALID_PARAMETER_VALUE"
        return is_invalid or super().is_refusal(error)

    def _metrics(self, records: Sequence[Record]) -> Iterator[Metric]:
        for record in records:
            for name, value in numbers(record.data):
                if not self._is_repeat(record, key := _key(name), value):
                    yield Metric(key, value, record.time // 1000, record.step)

    def _is_repeat(self, record: Record, key: str, value: float) -> bool:
        """Outside a fit, another value at an old step is a new result, such as a checkpoint's score on other data."""
        if record.step > self._stored_up_to.get(key, -1):
            return False
        if not record.in_fit and key not in self._histories:
            history = self._client.get_metric_history(self._id, key)
            self._histories[key] = {(metric.step, repr(metric.value)) for metric in history}
        return record.in_fit or (record.step, repr(value)) in self._histories[key]

    def _log_params(self, params: dict[str, str]) -> None:
        new = {name: value for name, value in params.items() if name not in self._params}
        self._client.log_batch(self._id, params=[Param(*item) for item in new.items()], synchronous=True)
        self._params.update(new)
        for name, value in params.items():
            if value != self._params[name]:  # MLflow keeps a parameter's first value for good
                self._client.set_tag(self._id, _key(f"changed/{name}"), value)

    def _log_artifacts(self, record: Record) -> None:
        with tempfile.TemporaryDirectory() as folder:
            if record.kind == "file":
                self._refuse_to_replace(record)
                record.copy_into(Path(folder))
            else:
                Path(folder, record.path).parent.mkdir(parents=True)
                for suffix, png in record.data.pictures().items():
                    Path(folder, f"{record.path}{suffix}.png").write_bytes(png)
            self._client.log_artifacts(self._id, folder)

    def _refuse_to_replace(self, record: Record) -> None:
        siblings = (
            [] if record.overwrite else self._client.list_artifacts(self._id, os.path.dirname(record.path) or None)
        )
        if any(sibling.path == record.path for sibling in siblings):
            raise FileExistsError(f"The run has {record.path}. Pass overwrite=True to replace it.")


def _key(name: str) -> str:
    """Return a name that MLflow accepts."""
    return re.sub(r"^\.\.|[^/\w.\- ]", "_", safe_path(str(name)))[:250].rstrip("/")
