import io

import pytest
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from composer.loggers import TensorboardLogger
from composer.testing import logger_suite
from composer_logger_support.testing import LOSS, SCORE, TASK, evaluate_checkpoints, fit_with_a_crash, log_every_kind


def series(destination, folder, name):
    return [(event.step, event.value) for event in read(folder).Scalars(name)]


test_conformance = logger_suite(TensorboardLogger, read=series)


def read(folder):
    return EventAccumulator(str(folder / "run")).Reload()


def test_curves_after_a_crash_are_those_of_an_unbroken_run(tmp_path):
    expected = fit_with_a_crash(lambda: TensorboardLogger(tmp_path), tmp_path / "saved")
    events = read(tmp_path)
    for name in (LOSS, SCORE):
        assert [(event.step, pytest.approx(event.value)) for event in events.Scalars(name)] == expected[name]
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path / "run"), {"tensors": 0}).Reload()
    for name in ("seen", "said"):  # only this reader, the server's, hides superseded text
        assert [event.step for event in served.Tensors(name)] == [step for step, _ in expected[SCORE]]


def test_evaluating_checkpoints_adds_each_new_result_and_removes_nothing(tmp_path):
    evaluate_checkpoints(lambda: TensorboardLogger(tmp_path), tmp_path / "saved")
    events, apart = read(tmp_path), EventAccumulator(str(tmp_path / "run/step-3")).Reload()
    assert [event.step for event in events.Scalars(LOSS)] == list(range(6))
    assert [event.step for event in events.Scalars("metrics/eval/CrossEntropy")] == [3, 6, 6, 6]
    assert [event.step for event in apart.Scalars("metrics/eval/CrossEntropy")] == [3]


def test_a_new_run_of_the_same_name_hides_the_old_one_only_once_it_trains(tmp_path):
    TASK.fit(loggers=TensorboardLogger(tmp_path), run_name="run").close()
    (old,) = (tmp_path / "run").iterdir()
    old.write_bytes(old.read_bytes()[:-9])  # as a kill leaves it
    trainer = TASK.trainer(loggers=(board := TensorboardLogger(tmp_path)), run_name="run", max_duration="2ba")
    trainer.logger.log_metrics({"baseline": 1})
    board.flush()
    assert len(read(tmp_path).Scalars(LOSS)) == 5
    trainer.fit()
    assert [len(read(tmp_path).Scalars(name)) for name in (LOSS, "baseline")] == [2, 1]


def test_every_kind_of_record_is_stored(tmp_path):
    log_every_kind(TensorboardLogger(tmp_path), tmp_path)
    events = read(tmp_path)

    def page(tag):
        return markdown_to_safe_html(events.Tensors(tag)[-1].tensor_proto.string_val[0])

    assert events.Scalars("per_class/1")[0].value == 0.75
    assert "<td>optimizer/lr</td>\n<td>0.05</td>" in page("hyperparameters")
    assert "<td>&#60;b&#62;a&#124;b&#60;/b&#62;</td>" in page("samples")
    assert Image.open(io.BytesIO(events.Images("inputs")[0].encoded_image_string)).getpixel((0, 0)) == (255, 0, 0)
    assert events.Images("inputs-truth")[0].step == 2
    assert (tmp_path / "run/files/notes/note.txt").read_text() == "a note"
