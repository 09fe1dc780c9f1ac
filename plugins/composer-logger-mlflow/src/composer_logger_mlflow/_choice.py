"""Which run and experiment the user has chosen through MLflow itself."""

from __future__ import annotations

import os
from dataclasses import dataclass

import mlflow
from mlflow.tracking import fluent
from mlflow.tracking.default_experiment import DEFAULT_EXPERIMENT_ID, registry


@dataclass(frozen=True)
class Choice:
    """The ids of a run and an experiment, where there are any."""

    run: str | None
    experiment: str | None

    @classmethod
    def of_user(cls, uri: str, *, is_experiment_named: bool) -> Choice:
        """Follow the order of ``mlflow.start_run``. Call it on the user's thread, to which an active run belongs."""
        is_same_store = uri.rstrip("/") == mlflow.get_tracking_uri().rstrip("/")
        active = mlflow.active_run()
        run = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID") or None
        return cls(run, None if is_experiment_named else _experiment(is_same_store))


def _experiment(is_same_store: bool) -> str | None:
    # MLflow has no public way to ask. Its private function would also create the experiment, over the network.
    if chosen := getattr(fluent, "_active_experiment_id", None):
        return str(chosen) if is_same_store else None  # in another store, the id is that of some other experiment
    if "MLFLOW_EXPERIMENT_NAME" in os.environ:
        return None
    if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return chosen
    provided = registry.get_experiment_id() if is_same_store else None  # such as a Databricks notebook's own
    return None if provided == DEFAULT_EXPERIMENT_ID else provided
