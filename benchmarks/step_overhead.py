"""What a trainer adds to each step: a 16-16-4 MLP, batch 8, SGD, on one thread.

"bare" feeds a list of batches, with no metrics, logger or progress bar. "defaults" feeds a shuffled DataLoader, with
whatever the trainer does unless told otherwise (for ours: training accuracy and a progress bar). Ignite does neither by
default, so the row "ignite watching" adds its Accuracy and its ProgressBar. The clock runs from step 200 to the last. A
shared machine's speed drifts, so each process alternates its trainer with the plain loop, and its ratio is the median
of those pairs.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import _harness
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

WARM_UP = 200


class Clocked(nn.Sequential):
    """The network, which reads the clock itself so that every contender is timed alike."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
        self.times: list[float] = []

    def forward(self, inputs: Any) -> Any:
        self.times.append(time.perf_counter())
        return super().forward(inputs)


class Batches(list[Any]):
    batch_size = 8  # MosaicML Composer asks for it


def sgd(net: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(net.parameters(), lr=0.01)


def plain(net: nn.Module, loader: Any, bare: bool) -> None:
    optimizer = sgd(net)
    for inputs, labels in loader:
        optimizer.zero_grad()
        functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()


def composer(net: nn.Module, loader: Any, bare: bool) -> None:
    """Ours or, in the peers' environment, MosaicML's: the script is the same."""
    from composer import Trainer
    from composer.models import ComposerClassifier, ComposerModel

    class Bare(ComposerModel):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, batch: Any) -> Any:
            return self.net(batch[0])

        def loss(self, outputs: Any, batch: Any) -> Any:
            return functional.cross_entropy(outputs, batch[1])

    model = Bare() if bare else ComposerClassifier(net, num_classes=4)
    options = {"max_duration": "1ep", "device": "cpu", "progress_bar": not bare}
    Trainer(model=model, train_dataloader=loader, optimizers=sgd(net), **options).fit()


def ignite(net: nn.Module, loader: Any, bare: bool) -> None:
    from ignite.engine import create_supervised_trainer

    create_supervised_trainer(net, sgd(net), functional.cross_entropy).run(loader)


def ignite_watching(net: nn.Module, loader: Any, bare: bool) -> None:
    from ignite.engine import create_supervised_trainer
    from ignite.handlers import ProgressBar
    from ignite.metrics import Accuracy

    outputs = {"output_transform": lambda inputs, labels, logits, loss: (logits, labels)}
    engine = create_supervised_trainer(net, sgd(net), functional.cross_entropy, **outputs)
    if not bare:
        Accuracy().attach(engine, "accuracy")  # the cheapest way: it is computed once an epoch, and is not on the bar
        ProgressBar().attach(engine)
    engine.run(loader)


def lightning(net: nn.Module, loader: Any, bare: bool) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def training_step(self, batch: Any) -> Any:
            return functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return sgd(net)

    logging.disable(logging.WARNING)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False} if bare else {}
    loader = dict(enumerate(loader)).values() if bare else loader  # it would take a list for several loaders
    with tempfile.TemporaryDirectory() as folder:
        Trainer(max_epochs=1, accelerator="cpu", default_root_dir=folder, **quiet).fit(Module(), loader)


TRAINERS = {
    "composer": composer,
    "ignite": ignite,
    "ignite watching": ignite_watching,
    "lightning": lightning,
    "mosaicml": composer,
}


def microseconds(train: Callable[..., None], steps: int, bare: bool) -> float:
    samples = TensorDataset(torch.randn(8 * steps, 16), torch.randint(4, (8 * steps,)))
    net, loader = Clocked(), DataLoader(samples, 8, shuffle=True)
    train(net, Batches(loader) if bare else loader, bare)
    return 1e6 * (net.times[-1] - net.times[WARM_UP]) / (len(net.times) - 1 - WARM_UP)


def measure(contender: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    figures = {}
    for mode, rounds in (("bare", 15), ("defaults", 5)):
        steps, rounds = (300, 1) if options.quick else (700, rounds)
        turns = [plain, TRAINERS[contender]]
        pairs = [[microseconds(train, steps, mode == "bare") for train in turns] for _ in range(rounds)]
        figures[f"{mode} plain us"] = statistics.median(base for base, _ in pairs)
        figures[f"{mode} us"] = statistics.median(own for _, own in pairs)
        figures[f"{mode} ratio"] = statistics.median(own / base for base, own in pairs)
    return figures


if __name__ == "__main__":
    options = _harness.parse(_harness.parser(__doc__), measure)
    runs = _harness.in_turn(options, ["composer"], peers=list(TRAINERS)[1:])
    ratios = {
        f"{name} over the plain loop, {mode}": _harness.median(own, f"{mode} ratio")
        for mode in ("defaults", "bare")
        for name, own in runs.items()
    }
    _harness.report(options, runs, ratios)
