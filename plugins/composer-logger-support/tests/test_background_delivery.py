import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from composer_logger_support import BackgroundDestination, Images, Sink, _destination, _sender, safe_path
from composer_logger_support.testing import LOSS, TASK


class Destination(BackgroundDestination, Sink):
    """Keeps records in a list. It fails with ``error`` if that is set, and hangs while ``gate`` is closed."""

    period = 0.01

    def __init__(self, error=None, **options):
        super().__init__(**options)
        self.records, self.error, self.gate = [], error, threading.Event()
        self.gate.set()

    def make_sink(self, run, *, is_resumed):
        return self

    def connect(self):
        pass

    def write(self, records):
        self.gate.wait()
        if self.error:
            raise self.error
        self.records += records

    def steps(self, name=LOSS):
        return [record.step for record in self.records if record.kind == "metrics" and name in record.data]


def test_a_failing_destination_warns_once_and_gets_everything_when_it_recovers():
    destination = Destination(ConnectionError("down"))
    with pytest.warns(UserWarning, match="is failing.*down") as caught:
        trainer = TASK.fit(loggers=destination)
    assert sum("is failing" in str(warning.message) for warning in caught) == 1
    destination.error = None
    trainer.close()
    assert destination.steps() == list(range(6))


def test_delivery_is_tried_again_unasked_and_without_a_global_draw():
    arrived, failures = threading.Event(), [OSError("down")] * 3

    class Flaky(Destination):
        def write(self, records):
            if failures:
                raise failures.pop()
            arrived.set()

    trainer = TASK.trainer(loggers=Flaky())
    before = random.getstate()
    with pytest.warns(UserWarning, match="is failing"):
        trainer.logger.log_metrics({"a": 1})
        assert arrived.wait(60)
        trainer.close()
    assert random.getstate() == before


def test_a_hanging_destination_holds_up_nothing_and_its_buffer_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(_sender, "MAX_RECORDS", 4)
    monkeypatch.setattr(_destination, "CHECKPOINT_WAIT", 0.01)
    destination = Destination()
    destination.gate.clear()
    with pytest.warns(UserWarning, match="too far behind"):
        trainer = TASK.fit(loggers=destination, save_folder=tmp_path, save_interval="1ba")
    assert trainer.state.timestamp.batch == 6 and not destination.records
    destination.gate.set()
    with pytest.warns(UserWarning, match="2 records not delivered"):
        trainer.close()
    assert destination.steps() == [0, 1, 2, 3]


def test_copies_of_files_that_wait_are_bounded_and_cleared_away(monkeypatch, tmp_path):
    monkeypatch.setitem(_sender.MAX_BYTES, "file", 10)
    (tmp_path / "file").write_text("twelve bytes")
    destination = Destination(ConnectionError())
    trainer = TASK.trainer(loggers=destination)
    with pytest.warns(UserWarning) as caught:
        trainer.logger.upload_file("first", tmp_path / "file")
        trainer.logger.upload_file("second", tmp_path / "file")
        destination.error = None
        trainer.close()
    assert any("too far behind" in str(warning.message) for warning in caught)
    assert [(record.name, record.data.exists()) for record in destination.records] == [("first", False)]


def test_a_record_that_is_refused_does_not_block_the_rest():
    destination = Destination(ValueError("no"))
    trainer = TASK.trainer(loggers=destination)
    with pytest.warns(UserWarning, match="could not store 'bad'"):
        trainer.logger.log_table(["a"], [[1]], name="bad")
        destination.flush()
    destination.error = None
    trainer.fit()
    assert destination.steps() == list(range(6))


def test_what_a_checkpoint_covers_is_delivered_before_it_is_written():
    destination = Destination()
    destination.period = 1000
    trainer = TASK.trainer(loggers=destination)
    trainer.logger.log_metrics({"early": 1})
    destination.state_dict()
    assert destination.steps("early") == [0]


def test_steps_count_on_when_a_fit_resets_the_clock():
    destination = Destination()
    TASK.fit(loggers=destination, max_duration="3ba").fit(duration="2ba", reset_time=True)
    assert destination.steps() == list(range(5))


def test_log_interval_thins_out_the_batches():
    destination = Destination(log_interval=4)
    TASK.fit(loggers=destination)
    assert destination.steps() == [0, 4]
    with pytest.raises(ValueError, match="at least 1"):
        Destination(log_interval=0)


def test_a_checkpoint_of_format_1_is_continued():
    destination = Destination()
    trainer = TASK.trainer(loggers=destination, run_name="run")
    run = {"name": "run", "id": "abc", "time": 5, "step": 7, "offset": 7, "metrics": {"seen": 1}}
    destination.load_state_dict({"version": 1, "run": run})
    trainer.logger.log_metrics({"seen": 1})
    trainer.logger.log_metrics({"seen": 1, "new": 2})  # another result, though one of its values is the same
    trainer.close()
    assert [(record.step, record.data) for record in destination.records] == [(7, {"seen": 1, "new": 2})]


@pytest.mark.parametrize(
    ("images", "channels_last"),
    [
        (torch.ones(5, 6), False),
        (torch.ones(1, 1, 5, 6, dtype=torch.bfloat16), False),
        ([np.full((5, 6, 4), 255, np.uint8)], True),
        (Image.new("L", (6, 5), 255), False),
    ],
)
def test_any_layout_of_a_white_image_becomes_white_rgb(images, channels_last):
    (pixels,) = Images.copy_of(images, channels_last, None, None, True).pixels
    np.testing.assert_array_equal(pixels, np.full((5, 6, 3), 255))


def test_a_normalised_image_is_squeezed_into_range():
    (pixels,) = Images.copy_of(torch.tensor([[-2.0, 0, 3]]), False, None, None, True).pixels
    assert pixels[0, :, 0].tolist() == [0, 102, 255]


def test_images_and_masks_of_a_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="channels_last"):
        Images.copy_of(torch.ones(8, 8, 3), False, None, None, True)
    with pytest.raises(ValueError, match="one mask for each image"):
        Images.copy_of(torch.ones(2, 3, 8, 8), False, {"truth": torch.ones(1, 8, 8)}, None, True)


def test_a_name_cannot_leave_its_folder():
    assert [safe_path(name) for name in ("/a/b", "../../a", "..\\a", "C:/a", "")] == [
        "a/b",
        "_/_/a",
        "_/a",
        "C_/a",
        "_",
    ]
