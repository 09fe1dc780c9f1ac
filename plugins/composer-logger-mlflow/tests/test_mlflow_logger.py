import json
import random
import socket
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient
from PIL import Image

from composer.loggers import MLFlowLogger
from composer.testing import logger_suite
from composer_logger_support.testing import LOSS, SCORE, TASK, evaluate_checkpoints, fit_with_a_crash, log_every_kind


@pytest.fixture(scope="module", autouse=True)
def client(tmp_path_factory):
    """One SQLite store for all tests, since making its tables takes seconds."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "")
        patch.delenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER")  # so that what the logger sets is undone
        yield MlflowClient()


def series(destination, folder, name):
    client = MlflowClient()
    history = client.get_metric_history(only_run(client, folder.name).info.run_id, name)
    return [(metric.step, metric.value) for metric in history]


test_conformance = logger_suite(lambda folder: MLFlowLogger(folder.name), read=series)


def only_run(client, experiment):
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def test_history_after_a_crash_is_that_of_one_unbroken_run(client, tmp_path):
    expected = fit_with_a_crash(lambda: MLFlowLogger("crash"), tmp_path)
    run = only_run(client, "crash").info
    for name in (LOSS, SCORE):
        assert sorted((one.step, one.value) for one in client.get_metric_history(run.run_id, name)) == expected[name]
    assert (run.run_name, run.status) == ("run", "FINISHED")
    assert {one.path for one in client.list_artifacts(run.run_id)} == {"images", "tables"}, "checkpoints are not copied"


def test_evaluating_checkpoints_adds_each_new_result_and_removes_nothing(client, tmp_path):
    evaluate_checkpoints(lambda: MLFlowLogger("tested"), tmp_path)
    history = client.get_metric_history(only_run(client, "tested").info.run_id, "metrics/eval/CrossEntropy")
    assert sorted(one.step for one in history) == [3, 3, 6, 6, 6]


def test_every_kind_of_record_is_stored_without_a_global_draw(client, tmp_path):
    log_every_kind(MLFlowLogger("kinds", run_name="mine", tags={"team": 7}), tmp_path)
    watched, run = random.getstate(), only_run(client, "kinds")
    files = Path(client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    assert (run.info.run_name, run.data.tags["team"], run.data.params) == ("mine", "7", {"optimizer/lr": "0.05"})
    assert run.data.metrics["per_class/1"] == 0.75
    assert json.loads((files / "tables/samples/step-2.json").read_text())["data"] == [["<b>a|b</b>", 2]]
    assert Image.open(files / "images/inputs/step-2.png").convert("RGB").getpixel((0, 0)) == (255, 0, 0)
    assert (files / "notes/note.txt").read_text() == "a note"
    TASK.fit(max_duration="2ba")
    assert random.getstate() == watched


def test_odd_names_and_changed_settings_are_kept(client):
    trainer = TASK.trainer(loggers=MLFlowLogger("odd"))
    trainer.logger.log_metrics({"top@5 (%)": 1, "/../x": 2})
    trainer.logger.log_hyperparameters({"lr": 1})
    trainer.logger.log_hyperparameters({"lr": 2})
    trainer.close()
    data = only_run(client, "odd").data
    assert data.metrics == {"top_5 ___": 1, "_/x": 2}
    assert (data.params["lr"], data.tags["changed/lr"]) == ("1", "2")


@pytest.fixture
def choose(monkeypatch):
    """``mlflow.set_experiment``, until the test ends."""
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    return mlflow.set_experiment


def loss_steps(client, run):
    return sorted(one.step for one in client.get_metric_history(run.info.run_id, LOSS))


def test_an_active_run_gets_the_metrics_of_each_trainer_and_is_not_ended(client, choose):
    choose("active")
    with mlflow.start_run(run_name="mine") as run:
        TASK.fit(loggers=MLFlowLogger(tags={"team": 7}), max_duration="2ba").close()
        with pytest.warns(UserWarning, match="already started"):
            TASK.fit(loggers=MLFlowLogger("elsewhere"), max_duration="1ba").close()
        stored = only_run(client, "active")
    assert (stored.info.status, stored.info.run_name, stored.data.tags["team"]) == ("RUNNING", "mine", "7")
    assert loss_steps(client, run) == [0, 0, 1] and client.get_experiment_by_name("elsewhere") is None


def test_a_run_that_the_environment_names_is_used_and_resumed(client, monkeypatch, tmp_path):
    run = client.create_run(client.create_experiment("handed"))
    monkeypatch.setenv("MLFLOW_RUN_ID", run.info.run_id)
    fit_with_a_crash(lambda: MLFlowLogger(run_name="renamed"), tmp_path)
    stored = only_run(client, "handed").info
    assert loss_steps(client, run) == list(range(9)) and (stored.status, stored.run_name) == ("RUNNING", "renamed")


def test_a_run_of_another_store_is_left_alone(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "apart")
    TASK.fit(loggers=MLFlowLogger(), max_duration="1ba").close()
    assert only_run(client, "apart").info.status == "FINISHED"


def test_the_experiment_is_the_one_that_mlflow_itself_would_take(client, choose, monkeypatch):
    def experiment_of(logger):
        trainer = TASK.trainer(loggers=logger)
        trainer.close()
        everywhere = [one.experiment_id for one in client.search_experiments()]
        (run,) = client.search_runs(everywhere, f"run_name = '{trainer.state.run_name}'")
        return client.get_experiment(run.info.experiment_id).name

    def check(expected):
        assert experiment_of(MLFlowLogger()) == expected
        with mlflow.start_run() as run:
            assert client.get_experiment(run.info.experiment_id).name == expected

    assert experiment_of(MLFlowLogger()) == "composer"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    check("by id")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by name")
    check("by name")
    choose("by call")
    check("by call")
    assert experiment_of(MLFlowLogger("by argument")) == "by argument"


def test_a_resumed_run_stays_in_the_experiment_where_it_began(client, choose, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "began")
    options = {"run_name": "run", "save_folder": tmp_path, "autoresume": True}
    TASK.fit(loggers=MLFlowLogger(), max_duration="1ba", **options).close()
    choose("since")
    TASK.fit(loggers=MLFlowLogger(), max_duration="2ba", **options).close()
    assert loss_steps(client, only_run(client, "began")) == [0, 1]


def test_on_databricks_the_warning_asks_for_an_absolute_name(monkeypatch):
    monkeypatch.setattr("composer_logger_mlflow.MlflowClient", lambda uri: None)
    with pytest.warns(UserWarning, match="absolute path"):
        TASK.trainer(loggers=MLFlowLogger(tracking_uri="databricks")).close()


def test_a_server_that_is_down_neither_ends_nor_changes_the_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as refusing, pytest.warns(UserWarning, match="is failing|6 records not delivered"):
        refusing.bind(("127.0.0.1", 0))
        trainer = TASK.fit(loggers=MLFlowLogger(tracking_uri=f"http://127.0.0.1:{refusing.getsockname()[1]}"))
        trainer.close()
    watched = random.getstate()
    assert trainer.state.timestamp.batch == TASK.fit().state.timestamp.batch
    assert random.getstate() == watched
