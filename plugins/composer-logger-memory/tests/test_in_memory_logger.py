from datetime import timedelta

import pytest
import torch

from composer.loggers import InMemoryLogger
from composer.testing import logger_suite
from composer_logger_support.testing import LOSS, SCORE, TASK, fit_with_a_crash, log_every_kind


def series(destination, folder, name):
    return [(int(timestamp.batch), value) for timestamp, value in destination.data[name]]


test_conformance = logger_suite(lambda folder: InMemoryLogger(), read=series)


def test_a_series_holds_the_losses_with_their_clock():
    trainer = TASK.fit(loggers=(logs := InMemoryLogger()))
    series = logs.get_timeseries(LOSS)
    assert series["batch"].tolist() == [0, 1, 2, 3, 4, 5] and series["epoch"].tolist() == [0, 0, 0, 1, 1, 1]
    assert series[LOSS][-1] == logs.most_recent_values[LOSS] == trainer.state.loss.item()
    with pytest.raises(ValueError, match=f"not been logged.*{LOSS}"):
        logs.get_timeseries("loss")


def test_series_after_a_crash_are_those_of_an_unbroken_run(tmp_path):
    made = []
    expected = fit_with_a_crash(lambda: made.append(InMemoryLogger()) or made[-1], tmp_path)
    for name in (LOSS, SCORE):
        assert [(int(timestamp.batch), value) for timestamp, value in made[-1].data[name]] == expected[name]
    assert made[-1].get_timeseries(LOSS)["total_wct"][1] == made[0].data[LOSS][1][0].total_wct > timedelta()
    assert not made[0].files, "checkpoints are not held in memory"


def test_every_kind_of_record_is_kept(tmp_path):
    log_every_kind(logs := InMemoryLogger(), tmp_path)
    assert logs.get_timeseries("per_class")["per_class"].tolist() == [[0.25, 0.75]]
    assert (logs.hyperparameters, logs.files) == ({"optimizer": {"lr": 0.05}}, {"notes/note.txt": b"a note"})
    assert logs.tables["samples"]["rows"] == [["<b>a|b</b>", 2]] and logs.images["inputs"].shape == (2, 3, 4, 4)


def test_a_checkpoint_of_format_1_is_read():
    series = {"counts": torch.tensor([[1, 5, 40, 0, 2, 16, 0]]), "values": torch.tensor([0.5])}
    (logs := InMemoryLogger()).load_state_dict({"version": 1, "series": {"loss": series}})
    assert (logs.most_recent_timestamps["loss"].sample, logs.most_recent_values) == (40, {"loss": 0.5})
