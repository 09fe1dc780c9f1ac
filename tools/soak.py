"""Kill a real training process with SIGKILL at random moments, and check that the run ends as an unbroken one does.

    python tools/soak.py --kills 50

It does so for a script of one fit, for one of three fits with code between them, and for that one saving in the
background.

Half of the kills are timed at random, and half wait for a save to be under way. Each process is forked from this one
after torch is imported, so a restart takes a moment.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from composer import Trainer
from composer.callbacks import BackgroundSaving
from composer.models import ComposerClassifier
from composer_core.checkpoint import read_checkpoint


class NoisySamples(Dataset[Any]):
    """Samples whose augmentation draws from all three global generators."""

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Any:
        return torch.arange(16.0).mul(index).sin() + torch.randn(16) + np.random.normal() + random.random(), index % 4


def build(folder: Path, *callbacks: Any) -> Trainer:
    """Begin the user's script, which is the same on every start. The first layer is not yet trained."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 4))
    return Trainer(
        model=ComposerClassifier(layers, train_metrics=[], val_metrics=[]),
        train_dataloader=DataLoader(NoisySamples(), 8, shuffle=True, num_workers=1, persistent_workers=True),
        optimizers=torch.optim.AdamW(layers[1:].parameters()),
        schedulers=lambda state: 1 - state.elapsed("dur"),
        callbacks=callbacks,
        device="cpu",
        seed=17,
        save_folder=folder,
        save_interval="3ba",
        save_num_checkpoints_to_keep=2,
        autoresume=True,
        progress_bar=False,
    )


def one_fit(folder: Path, steps: int) -> None:
    trainer = build(folder)
    trainer.state.optimizers[0].add_param_group({"params": trainer.state.model.module[0].parameters()})
    trainer.fit(duration=f"{steps}ba")


def three_fits(folder: Path, steps: int, *callbacks: Any) -> None:
    """Train with the first layer frozen, then everything on the model's own labels, and then with a new head."""
    trainer = build(folder, *callbacks)
    layers, optimizer = trainer.state.model.module, trainer.state.optimizers[0]
    layers[0].requires_grad_(False)
    trainer.fit(duration=f"{steps // 3}ba")
    inputs = torch.randn(64, 16)
    (outputs,) = trainer.predict([(inputs, torch.zeros(64))])
    optimizer.add_param_group({"params": layers[0].requires_grad_().parameters(), "lr": 1e-4})
    labelled = DataLoader(TensorDataset(inputs, outputs.argmax(1)), 8, shuffle=True)
    trainer.fit(train_dataloader=labelled, duration=f"{steps // 3}ba")
    layers[-1].reset_parameters()
    optimizer.param_groups[0]["weight_decay"] *= 2
    trainer.fit(duration=f"{steps // 3}ba")


def in_the_background(folder: Path, steps: int) -> None:
    three_fits(folder, steps, BackgroundSaving())


SCRIPTS = {"one-fit": one_fit, "three-fits": three_fits, "background": in_the_background}
Script = Callable[[Path], None]


def start(script: Script, folder: Path) -> Any:
    def run() -> None:
        os.setsid()  # so that the kill takes the loader's worker too
        script(folder)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def is_saving(folder: Path) -> bool:
    return any(folder.glob(".*.partial"))


def saved_batch(folder: Path) -> int:
    return max((int(path.name.split("-")[1].removeprefix("ba")) for path in folder.glob("ep*.pt")), default=0)


def kill_once(script: Script, folder: Path, batch: int, delay: float, inside_a_save: bool) -> bool | None:
    """Start the script, and kill it ``delay`` after it has saved ``batch`` or a later one.

    Return whether a save was cut short, or ``None`` if the script ended first.
    """
    batch, process = max(batch, saved_batch(folder) + 1), start(script, folder)
    while process.is_alive() and saved_batch(folder) < batch:
        time.sleep(0.001)
    time.sleep(delay)
    while inside_a_save and process.is_alive() and not is_saving(folder):
        pass
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if process.exitcode > 0:
        sys.exit(f"The run failed with code {process.exitcode}.")
    return is_saving(folder) if process.exitcode else None


def finish(script: Script, folder: Path) -> Any:
    """Run the script to its end, and return its weights and optimizer state."""
    process = start(script, folder)
    process.join()
    if process.exitcode:
        sys.exit(f"The run failed with code {process.exitcode}.")
    state = read_checkpoint(folder / "latest-rank0.pt")["state"]
    return state["model"], state["optimizers"]["AdamW"]["state"], state["timestamp"]["batch"]


def soak(name: str, kills: int, steps: int, moments: random.Random) -> None:
    """Spread the kills over the run's first five sixths, so that every fit gets some."""
    script, cut_short = functools.partial(SCRIPTS[name], steps=steps), []
    with tempfile.TemporaryDirectory() as scratch:
        broken, unbroken = Path(scratch, "broken"), Path(scratch, "unbroken")
        for kill in range(kills):
            batch = (kill + 1) * steps * 5 // (6 * kills)
            cut_short.append(kill_once(script, broken, batch, moments.uniform(0, 0.02), kill % 2 == 1))
        torch.testing.assert_close(finish(script, broken), finish(script, unbroken), rtol=0, atol=0)
    killed, inside = kills - cut_short.count(None), cut_short.count(True)
    print(f"{name}: {killed} kills, {inside} inside a save: the weights are identical to an unbroken run's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="for each script")
    parser.add_argument("--steps", type=int, help="a run's length (default 30 per kill)")
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--seed", type=int, default=0, help="decides the moments")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # imports the rest of torch once, instead of in every process
    for name in options.scripts:
        soak(name, options.kills, options.steps or 30 * options.kills, random.Random(options.seed))


if __name__ == "__main__":
    main()
