import json
import re
import tracemalloc

import pytest
from PIL import Image

from composer.loggers import FileLogger
from composer.testing import logger_suite
from composer_logger_support import Record, Run
from composer_logger_support.testing import LOSS, SCORE, TASK, evaluate_checkpoints, fit_with_a_crash, log_every_kind


def series(destination, folder, name):
    found = re.findall(rf"\[batch=(\d+)\] metrics: .*{name}=(\S+)", (folder / "log.txt").read_text())
    return [(int(step), float(value)) for step, value in found]


test_conformance = logger_suite(lambda folder: FileLogger(folder / "log.txt"), read=series)


def read(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_json_lines_after_a_crash_are_those_of_an_unbroken_run(tmp_path):
    expected = fit_with_a_crash(lambda: FileLogger(tmp_path / "{run_name}.jsonl"), tmp_path / "saved")
    records = read(tmp_path / "run.jsonl")
    for name in (LOSS, SCORE):
        assert [(one["step"], one["data"][name]) for one in records if name in one["data"]] == expected[name]
    for name in ("seen", "said"):
        assert [one["step"] for one in records if one.get("name") == name] == [step for step, _ in expected[SCORE]]
    assert [one["step"] for one in read(tmp_path / "run.jsonl.superseded")][:2] == [6, 7]
    assert not list(tmp_path.glob("run.jsonl.files/**/*.pt")), "checkpoints are not copied"


def test_text_after_a_crash_is_that_of_an_unbroken_run(tmp_path):
    expected = fit_with_a_crash(lambda: FileLogger(tmp_path / "log.txt"), tmp_path / "saved")
    found = re.findall(rf"\[batch=(\d+)\] metrics: .*{LOSS}=(\S+)", (tmp_path / "log.txt").read_text())
    assert [(int(step), float(loss)) for step, loss in found] == expected[LOSS]


def test_evaluating_checkpoints_adds_each_new_result_and_removes_nothing(tmp_path):
    evaluate_checkpoints(lambda: FileLogger(tmp_path / "log.jsonl"), tmp_path / "saved")
    for name, steps in {LOSS: [0, 1, 2, 3, 4, 5], "metrics/eval/CrossEntropy": [3, 6, 6, 6, 3]}.items():
        assert [one["step"] for one in read(tmp_path / "log.jsonl") if name in one["data"]] == steps


def test_what_is_logged_between_loading_and_training_outlasts_the_rewind(tmp_path):
    log = tmp_path / "log.jsonl"
    first = TASK.fit(loggers=FileLogger(log), run_name="run", save_folder=tmp_path)
    first.close()
    trainer = TASK.trainer(loggers=(file := FileLogger(log)), run_name="run", load_path=first.saved_checkpoints[0])
    trainer.logger.log_metrics({"baseline": 1})
    file.flush()
    trainer.fit()
    assert [(one["step"], LOSS in one["data"]) for one in read(log)][2:5] == [(2, True), (3, False), (3, True)]
    assert [one["step"] for one in read(tmp_path / "log.jsonl.superseded")] == [3, 4, 5]


def test_half_a_line_left_by_a_kill_is_removed(tmp_path):
    log, options = tmp_path / "log.jsonl", {"run_name": "run", "save_folder": tmp_path / "saved", "autoresume": True}
    TASK.fit(loggers=FileLogger(log), max_duration="2ba", **options).close()
    log.write_text(log.read_text() + '{"time": "20')
    TASK.fit(loggers=FileLogger(log), max_duration="4ba", **options).close()
    assert [record["step"] for record in read(log)] == [0, 1, 2, 3]


@pytest.mark.parametrize("covered", [0, 7_001, 20_000])
def test_a_resume_holds_little_of_the_log_in_memory_wherever_the_checkpoint_is(tmp_path, covered):
    lines = [f'{{"time": "{Record.format_time(step + 1)}", "data": "{step:0800}"}}\n' for step in range(20_000)]
    (log := tmp_path / "log.jsonl").write_text("".join(lines) + '{"time": "19')
    (superseded := tmp_path / "log.jsonl.superseded").touch()
    sink = FileLogger(log).make_sink(Run("run", time=covered), is_resumed=True)
    tracemalloc.start()
    sink.connect()
    sink.rewind()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(map(len, lines)) / 5
    assert (log.read_text(), superseded.read_text()) == ("".join(lines[:covered]), "".join(lines[covered:]))


def test_every_kind_of_record_is_stored(tmp_path):
    log_every_kind(FileLogger(tmp_path / "log.jsonl"), tmp_path)
    last, files = {record["kind"]: record for record in read(tmp_path / "log.jsonl")}, tmp_path / "log.jsonl.files"
    assert last["metrics"] | {"time": 0} == {
        "time": 0,
        "version": 1,
        "step": 2,
        "kind": "metrics",
        "data": {"per_class": [0.25, 0.75]},
    }
    assert last["hyperparameters"]["data"] == {"optimizer": {"lr": 0.05}}
    assert last["table"]["data"] == {"columns": ["text", "score"], "rows": [["<b>a|b</b>", 2]]}
    assert (files / last["file"]["data"]["path"]).read_text() == "a note"
    plain, masked = (Image.open(files / path).convert("RGB") for path in last["images"]["data"]["paths"])
    assert plain.size == (10, 4) and plain.getpixel((0, 0)) == (255, 0, 0) != masked.getpixel((0, 0))


@pytest.mark.parametrize(("name", "written"), [("log.txt", "a\\nb=NaN"), ("log.jsonl", '"a\\nb": "NaN"')])
def test_odd_names_and_values_stay_on_one_line(tmp_path, name, written):
    trainer = TASK.trainer(loggers=FileLogger(tmp_path / name))
    trainer.logger.log_metrics({"a\nb": float("nan")})
    trainer.close()
    (line,) = (tmp_path / name).read_text().splitlines()
    assert written in line


def test_another_runs_log_is_set_aside_unless_overwrite_is_given(tmp_path):
    (log := tmp_path / "log.txt").write_text("earlier\n")
    with pytest.warns(UserWarning, match="earlier log"):
        TASK.fit(loggers=FileLogger(log)).close()
    TASK.fit(loggers=FileLogger(log, overwrite=True), max_duration="1ba").close()
    assert len(log.read_text().splitlines()) == 1
    assert {path.name: path.read_text() for path in tmp_path.glob("log.txt.*")} == {"log.txt.1": "earlier\n"}


@pytest.mark.parametrize("options", [{"filename": "{nope}.txt"}, {"filename": "s3://a/b"}, {"flush_interval": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError):
        FileLogger(**options)
