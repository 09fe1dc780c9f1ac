import io
import json
import subprocess
import sys

import pytest
from PIL import Image

from composer.loggers import ObjectStoreLogger, RemoteUploaderDownloader
from composer.testing import logger_suite
from composer_logger_support.testing import LOSS, SCORE, TASK, evaluate_checkpoints, fit_with_a_crash, log_every_kind


def series(destination, folder, name):
    records = [json.loads(line) for part in folder.glob("store/run/logs/*") for line in part.read_bytes().splitlines()]
    return [(record["step"], record["data"][name]) for record in records if name in record["data"]]


test_conformance = logger_suite(lambda folder: ObjectStoreLogger(f"file://{folder}/store"), read=series)


def get(s3, key, bucket="logs"):
    return s3.get_object(Bucket=bucket, Key=key)["Body"].read()


def read(s3, prefix, bucket="logs"):
    parts = s3.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/run/logs/")["Contents"]
    return [json.loads(line) for part in parts for line in get(s3, part["Key"], bucket).splitlines()]


def test_the_log_after_a_crash_is_that_of_an_unbroken_run_and_checkpoints_are_uploaded(s3, tmp_path):
    expected = fit_with_a_crash(lambda: ObjectStoreLogger("s3://logs/crash"), tmp_path)
    records = read(s3, "crash")
    for name in (LOSS, SCORE):
        assert [(one["step"], one["data"][name]) for one in records if name in one["data"]] == expected[name]
    assert [one["step"] for one in records if one.get("name") == "seen"] == [step for step, _ in expected[SCORE]]
    assert get(s3, "crash/run/checkpoints/ep3-ba9-rank0.pt") == (tmp_path / "ep3-ba9-rank0.pt").read_bytes()


def test_evaluating_checkpoints_adds_each_new_result_and_removes_nothing(s3, tmp_path):
    evaluate_checkpoints(lambda: ObjectStoreLogger("s3://logs/tested"), tmp_path)
    records = read(s3, "tested")
    for name, steps in {LOSS: [0, 1, 2, 3, 4, 5], "metrics/eval/CrossEntropy": [3, 6, 6, 6, 3]}.items():
        assert [one["step"] for one in records if name in one["data"]] == steps


def test_a_new_run_of_the_same_name_sets_the_old_log_aside_only_once_it_trains(s3):
    TASK.fit(loggers=ObjectStoreLogger("s3://logs/again"), run_name="run").close()
    trainer = TASK.trainer(loggers=(store := ObjectStoreLogger("s3://logs/again")), run_name="run", max_duration="2ba")
    trainer.logger.log_metrics({"baseline": 1})
    store.flush()
    assert len(read(s3, "again")) == 7
    trainer.fit()
    assert [(one["step"], LOSS in one["data"]) for one in read(s3, "again")] == [(0, False), (0, True), (1, True)]


def test_every_kind_of_record_is_stored(s3, tmp_path):
    log_every_kind(destination := RemoteUploaderDownloader("s3://logs/kinds"), tmp_path)
    last = {record["kind"]: record["data"] for record in read(s3, "kinds")}
    assert (last["metrics"], last["hyperparameters"]) == ({"per_class": [0.25, 0.75]}, {"optimizer": {"lr": 0.05}})
    assert last["table"]["rows"] == [["<b>a|b</b>", 2]]
    assert Image.open(io.BytesIO(get(s3, f"kinds/{last['images']['paths'][0]}"))).getpixel((0, 0)) == (255, 0, 0)
    destination.download_file("notes/note.txt", tmp_path / "back.txt")
    assert get(s3, "kinds/notes/note.txt") == (tmp_path / "back.txt").read_bytes() == b"a note"


def test_a_file_is_not_replaced_without_overwrite(s3, tmp_path):
    s3.put_object(Bucket="logs", Key="keep/file", Body=b"old")
    (tmp_path / "file").write_text("new")
    trainer = TASK.trainer(loggers=ObjectStoreLogger("s3://logs/keep"))
    with pytest.warns(UserWarning, match="overwrite=True"):
        trainer.logger.upload_file("file", tmp_path / "file")
    assert get(s3, "keep/file") == b"old"
    trainer.logger.upload_file("file", tmp_path / "file", overwrite=True)
    assert get(s3, "keep/file") == b"new"
    trainer.close()


def test_records_wait_for_a_bucket_that_is_not_there_yet(s3):
    with pytest.warns(UserWarning, match="is failing"):
        trainer = TASK.fit(loggers=ObjectStoreLogger("s3://late/prefix"), run_name="run")
    s3.create_bucket(Bucket="late")
    trainer.close()
    assert [record["step"] for record in read(s3, "prefix", "late")] == list(range(6))


LEAVING = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from composer.loggers import ObjectStoreLogger
from composer_logger_support import _destination
from composer_logger_support.testing import TASK
from composer_remote import open_folder

def put_slowly(self, source, target, put=LocalFileSystem.put_file):
    time.sleep(0.5)
    ThreadPoolExecutor().submit(put, self, source, target).result()  # as the asynchronous clients need a pool

_destination.IDLE_WAIT = 0.01
MemoryFileSystem.pipe_file = lambda *args: threading.Event().wait()
LocalFileSystem.put_file = put_slowly
trainer = TASK.fit(loggers=ObjectStoreLogger("memory://hangs"))
open_folder(sys.argv[1]).store("last", lambda path: path.write_text("whole"))
"""


def test_at_exit_a_checkpoints_upload_is_finished_and_a_logger_that_hangs_is_left(tmp_path):
    command = [sys.executable, "-c", LEAVING, f"file://{tmp_path}"]
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stderr
    assert (tmp_path / "last").read_text() == "whole" and "6 records not delivered" in said


def test_a_plain_path_is_refused():
    with pytest.raises(ValueError, match="is a URL"):
        ObjectStoreLogger("bucket/prefix")
