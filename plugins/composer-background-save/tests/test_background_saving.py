import errno
import os
import shutil
import signal
import sys
import threading

import pytest
import torch
from torch import nn

from composer import Callback, Trainer
from composer.callbacks import BackgroundSaving
from composer.models import ComposerClassifier
from composer.testing import assert_same_weights, on_ranks
from composer.utils.checkpoint import CheckpointError, read_checkpoint

BATCHES = [(torch.arange(32.0).view(8, 4).sin() * number, torch.arange(8) % 4) for number in range(1, 7)]


def trainer(folder, *callbacks, sparse=False, **arguments):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 4))
    net[3].weight = net[0].weight
    net.register_buffer("view", torch.arange(12, dtype=torch.bfloat16).view(3, 4).T[1:])
    net.register_buffer("empty", torch.zeros(0, 2))
    net.register_buffer("sparse", torch.eye(2).to_sparse() if sparse else None)
    defaults = {"max_duration": "1ep", "save_interval": "2ba", "seed": 1, "device": "cpu", "progress_bar": False}
    return Trainer(
        model=ComposerClassifier(net, train_metrics=[]),
        train_dataloader=BATCHES,
        optimizers=torch.optim.AdamW(net.parameters(), lr=0.1),
        save_folder=folder,
        callbacks=callbacks,
        **defaults | arguments,
    )


def fit(*args, **kwargs):
    (run := trainer(*args, **kwargs)).fit()
    return run


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*.pt"))


class At(Callback):
    def __init__(self, **actions):
        self.actions = actions

    def batch_end(self, state, logger):
        self.actions.get(f"batch{int(state.timestamp.batch)}", lambda: None)()


def save_through(monkeypatch, before):
    """Call `before(batch)` just before the bytes of each checkpoint are written."""
    save = torch.save

    def slow_save(contents, file, **options):
        if isinstance(contents, dict):  # ranks also pickle tensors with it
            before(contents["state"]["timestamp"]["batch"])
        save(contents, file, **options)

    monkeypatch.setattr(torch, "save", slow_save)


def fill_the_disk_at(failing):
    def before(batch):
        if batch == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    return before


def test_training_goes_on_during_a_write_and_leaves_its_contents_alone(tmp_path, monkeypatch):
    expected = fit(tmp_path / "plain", sparse=True)
    trained_on = {batch: threading.Event() for batch in (2, 4)}
    save_through(monkeypatch, lambda batch: batch == 6 or trained_on[batch].wait(60) or pytest.fail("Training stood."))
    actual = fit(
        tmp_path / "run", BackgroundSaving(), At(batch3=trained_on[2].set, batch5=trained_on[4].set), sparse=True
    )
    assert checkpoints(tmp_path / "run") == checkpoints(tmp_path / "plain")
    for pair in zip(actual.saved_checkpoints, expected.saved_checkpoints, strict=True):
        ours, theirs = (read_checkpoint(path)["state"] for path in pair)
        moments = [saved["optimizers"]["AdamW"]["state"] for saved in (ours, theirs)]
        torch.testing.assert_close([ours["model"], moments[0]], [theirs["model"], moments[1]], rtol=0, atol=0)
        assert ours["model"]["module.0.weight"].data_ptr() == ours["model"]["module.3.weight"].data_ptr()


def test_a_kill_during_a_write_leaves_the_checkpoint_before_it_to_resume_from(tmp_path, monkeypatch):
    def as_a_kill_leaves_it(batch):
        if batch == 4:
            shutil.copytree(tmp_path / "run", tmp_path / "killed", symlinks=True)

    save_through(monkeypatch, as_a_kill_leaves_it)
    unbroken = fit(tmp_path / "run", BackgroundSaving(), save_num_checkpoints_to_keep=1)
    monkeypatch.undo()
    assert checkpoints(tmp_path / "run") == ["ep0-ba6-rank0.pt", "latest-rank0.pt"]
    resumed = trainer(tmp_path / "killed", BackgroundSaving(), autoresume=True)
    assert resumed.state.timestamp.batch == 2
    resumed.fit()
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("failing", [4, 6])
def test_a_failed_write_is_raised_deletes_nothing_and_is_made_up_for(tmp_path, monkeypatch, failing):
    save_through(monkeypatch, fill_the_disk_at(failing))
    run = trainer(tmp_path, BackgroundSaving(), save_num_checkpoints_to_keep=1)
    with pytest.raises(CheckpointError, match="No space left"):
        run.fit()
    assert run.saved_checkpoints == [str(tmp_path / f"ep0-ba{failing - 2}-rank0.pt")]
    assert read_checkpoint(tmp_path / "latest-rank0.pt")["state"]["timestamp"]["batch"] == failing - 2
    monkeypatch.undo()
    run.fit(duration="2ba")
    assert checkpoints(tmp_path) == [os.path.basename(*run.saved_checkpoints), "latest-rank0.pt"]


def test_a_crash_waits_for_the_write_under_way(tmp_path, monkeypatch):
    crashed = threading.Event()
    save_through(monkeypatch, lambda batch: crashed.wait(60))
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, BackgroundSaving(), At(batch3=lambda: crashed.set() or 1 / 0))
    assert checkpoints(tmp_path) == ["ep0-ba2-rank0.pt", "latest-rank0.pt"]


def test_a_write_that_fails_while_the_script_exits_is_reported(tmp_path, monkeypatch):
    leaving = threading.Event()
    save_through(monkeypatch, lambda batch: leaving.wait(60) and fill_the_disk_at(2)(batch))
    with pytest.raises(SystemExit), pytest.warns(UserWarning, match="No space left"):
        fit(tmp_path, BackgroundSaving(), At(batch3=lambda: leaving.set() or sys.exit()))


def test_a_signal_ends_the_run_with_its_last_checkpoint_on_disk(tmp_path):
    with pytest.raises(SystemExit), pytest.warns(UserWarning, match="Stopped by a signal"):
        fit(tmp_path, BackgroundSaving(), At(batch3=lambda: signal.raise_signal(signal.SIGTERM)))
    assert read_checkpoint(tmp_path / "latest-rank0.pt")["state"]["timestamp"]["batch"] == 3


def fail_on_rank_zero(folder):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        save_through(patch, fill_the_disk_at(4))
        (run := trainer(folder, BackgroundSaving())).fit()
    run.close()
    return int(run.state.timestamp.batch), checkpoints(folder)


def test_every_rank_raises_a_failed_write_at_the_next_save(tmp_path):
    assert on_ranks(fail_on_rank_zero, tmp_path) == [(6, ["ep0-ba2-rank0.pt", "latest-rank0.pt"])] * 2


def test_closing_the_trainer_ends_the_thread(tmp_path):
    before = set(threading.enumerate())
    run = fit(tmp_path, BackgroundSaving())
    (writer,) = (thread for thread in set(threading.enumerate()) - before if thread.name.startswith("composer-save"))
    run.close()
    assert not writer.is_alive()


def test_a_run_that_saves_nothing_is_refused():
    with pytest.raises(ValueError, match="save_folder"):
        fit(None, BackgroundSaving())
