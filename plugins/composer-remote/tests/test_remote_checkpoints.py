import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from composer import Callback
from composer.models import ComposerClassifier
from composer.testing import Task
from composer.utils.checkpoint import CheckpointError, read_checkpoint
from composer.utils.object_store import open_folder

MANIFEST = ".run-manifest.json"
TASK = Task(
    lambda: ComposerClassifier(torch.nn.Linear(4, 3), num_classes=3),
    lambda: [(torch.randn(4), index % 3) for index in range(24)],
)


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    """The temporary folder. Unless a test says otherwise, nothing is tried twice."""
    monkeypatch.setenv("COMPOSER_REMOTE_RETRY_SECONDS", "0")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    (folder := tmp_path / "staging").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def assert_unbroken(trainer):
    torch.testing.assert_close(trainer.state.model.state_dict(), TASK.fit().state.model.state_dict(), rtol=0, atol=0)


def fit(url, **options):
    return TASK.fit(**{"save_folder": url, "save_interval": "2ba", "run_name": "run", "autoresume": True, **options})


def writing(contents):
    return lambda path: path.write_bytes(contents)


@pytest.fixture(params=["s3", "file", "memory"])
def url(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url + "/run"
    return f"{request.param}://{tmp_path}/store"


def test_autoresume_works_from_the_store_alone_and_old_checkpoints_are_pruned(url, staging):
    fit(url, max_duration="4ba", save_num_checkpoints_to_keep=2)
    assert not list(staging.glob("composer-*"))
    resumed = TASK.trainer(
        save_folder=url, save_interval="2ba", run_name="run", autoresume=True, save_num_checkpoints_to_keep=2
    )
    assert resumed.state.timestamp.batch == 4
    resumed.fit()
    assert_unbroken(resumed)
    assert resumed.saved_checkpoints == [f"{url}/ep1-ba4-rank0.pt", f"{url}/ep1-ba6-rank0.pt"]
    assert sorted(open_folder(url).names()) == [MANIFEST, "ep1-ba4-rank0.pt", "ep1-ba6-rank0.pt"]


def test_keeping_none_leaves_all_in_the_store_and_none_on_this_machine(url, staging):
    fit(url, max_duration="4ba", save_num_checkpoints_to_keep=0)
    assert sorted(open_folder(url).names()) == [MANIFEST, "ep0-ba2-rank0.pt", "ep1-ba4-rank0.pt"]
    assert not list(staging.glob("composer-*"))


def test_a_script_of_two_fits_gets_the_end_of_the_first_back_from_the_store(url):
    def script():
        trainer = fit(url, max_duration="3ba", save_num_checkpoints_to_keep=1)
        between = trainer.state.model.module.weight.detach().clone()
        trainer.fit(duration="4ba")
        trainer.close()
        return between, trainer.state.model.module.weight

    torch.testing.assert_close(script(), script(), rtol=0, atol=0)
    assert sorted(open_folder(url).names()) == [MANIFEST, "ep1-ba3-rank0.pt", "ep2-ba7-rank0.pt"]


def test_load_path_takes_a_file_or_the_latest_link(url):
    fit(url, max_duration="4ba")
    assert_unbroken(TASK.fit(load_path=f"{url}/ep0-ba2-rank0.pt"))
    for link in ("latest-rank0.pt", "latest-rank0.pt.symlink"):
        assert read_checkpoint(f"{url}/{link}")["state"]["timestamp"]["batch"] == 4
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        read_checkpoint(f"{url}/nothing.pt")


def test_a_damaged_checkpoint_is_set_aside(s3):
    fit(s3.url, max_duration="4ba")
    s3.client.put_object(Bucket=s3.bucket, Key="ep1-ba4-rank0.pt", Body=b"PK half")
    with pytest.warns(UserWarning, match="damaged"):
        assert_unbroken(fit(s3.url))
    assert "ep1-ba4-rank0.pt.damaged" in s3.objects()


def test_training_goes_on_through_an_outage_and_the_retries_draw_nothing(s3, monkeypatch):
    monkeypatch.setenv("COMPOSER_REMOTE_RETRY_SECONDS", "60")
    refused = threading.Event()

    class Outage(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 1:
                s3.refuses = lambda method, path: refused.set() or True
            if state.timestamp.batch == 5:  # two checkpoints later
                assert refused.wait(60)
                s3.refuses = lambda method, path: False

    with pytest.warns(UserWarning, match="Trying again"):
        trainer = fit(s3.url, callbacks=Outage())
    watched = random.getstate()
    assert_unbroken(trainer)
    assert random.getstate() == watched
    assert s3.objects() == [
        MANIFEST,
        "ep0-ba2-rank0.pt",
        "ep1-ba4-rank0.pt",
        "ep1-ba6-rank0.pt",
        "latest-rank0.pt.symlink",
    ]


def test_after_a_failed_upload_nothing_is_linked_or_pruned_and_the_file_is_kept(s3, staging):
    s3.refuses = lambda method, path: method == "PUT" and "ba4" in path
    with pytest.raises(CheckpointError, match=r"Gave up on .*ba4.*kept on this machine: .*ep1-ba4-rank0.pt"):
        fit(s3.url, save_num_checkpoints_to_keep=1)
    assert s3.objects() == [MANIFEST, "ep0-ba2-rank0.pt", "latest-rank0.pt.symlink"]
    assert read_checkpoint(next(staging.glob("*/ep1-ba4-rank0.pt")))["state"]["timestamp"]["batch"] == 4
    s3.refuses = lambda method, path: False
    assert_unbroken(fit(s3.url))


def test_a_third_checkpoint_waits_for_room(s3, staging):
    folder, gate, staged = open_folder(s3.url), threading.Event(), []
    s3.refuses = lambda method, path: not gate.wait(60)
    folder.store("1", writing(b"1"))
    folder.store("2", writing(b"2"))
    threading.Timer(0.05, gate.set).start()
    folder.store("3", lambda path: staged.append(gate.is_set()) or path.write_bytes(b"3"))
    assert folder.names() == ["1", "2", "3"] and staged == [True]


def test_several_threads_may_store_link_and_remove(tmp_path, staging):
    folder, waiting = open_folder(f"file://{tmp_path}/store"), []

    def save(name):
        folder.store(f"{name}-old", writing(b"old"))
        folder.store(name, lambda path: waiting.append(len(list(staging.iterdir()))) or path.write_text(name))
        folder.link(f"{name}-latest", name)
        folder.remove(f"{name}-old")
        return folder.resolve(f"{name}-latest")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(save, "abcdefgh")) == list("abcdefgh")
    assert sorted(folder.names()) == list("abcdefgh") and max(waiting) <= 2


def test_a_failure_is_raised_once_and_the_next_call_takes_up_what_was_left(s3):
    folder = open_folder(s3.url)
    s3.refuses = lambda method, path: "first" in path
    folder.store("first", writing(b"1"))
    folder.link("latest", "first")
    with pytest.raises(CheckpointError, match="Gave up on .*first"):
        folder.flush()
    assert s3.objects() == []
    s3.refuses = lambda method, path: False
    folder.flush()
    assert s3.objects() == ["first", "latest.symlink"]


def test_a_file_is_stored_even_once_python_has_shut_its_executors(tmp_path, monkeypatch):
    folder = open_folder(f"file://{tmp_path}/store")
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    folder.store("late", writing(b"1"))
    assert (tmp_path / "store/late").read_bytes() == b"1"


def test_an_upload_that_stopped_between_its_parts_is_not_a_checkpoint(s3):
    fit(s3.url, max_duration="2ba")
    key = {"Bucket": s3.bucket, "Key": "ep1-ba4-rank0.pt"}
    s3.client.upload_part(**key, UploadId=s3.client.create_multipart_upload(**key)["UploadId"], PartNumber=1, Body=b"P")
    assert TASK.trainer(save_folder=s3.url, run_name="run", autoresume=True).state.timestamp.batch == 2


def test_half_a_file_on_a_plain_file_system_is_not_a_checkpoint(tmp_path, monkeypatch):
    def stop_halfway(self, source, target, **options):
        open(target, "wb").close()
        raise ConnectionError("lost")

    url = f"file://{tmp_path}/store"
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="lost"):
        patch.setattr("fsspec.implementations.local.LocalFileSystem.put_file", stop_halfway)
        fit(url, max_duration="2ba")
    assert open_folder(url).names() == [] != list((tmp_path / "store").iterdir())
    open_folder(url).prepare()
    assert not list((tmp_path / "store").iterdir())


def test_an_outage_at_the_start_is_not_taken_for_an_empty_folder(s3):
    s3.refuses = lambda method, path: method == "GET"
    with pytest.raises(CheckpointError, match="Cannot reach"):
        fit(s3.url + "/run")


def test_a_missing_bucket_is_reported_before_the_first_step(s3):
    trainer = TASK.trainer(save_folder="s3://no-such-bucket/run")
    with pytest.raises(CheckpointError, match="bucket's name"):
        trainer.fit()
    assert trainer.state.timestamp.batch == 0


def test_an_unknown_protocol_is_refused():
    with pytest.raises(ValueError, match="cannot open nope://"):
        open_folder("nope://bucket")
