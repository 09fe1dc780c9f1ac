"""Time to 92.5% on Fashion-MNIST with ResNet-8: a plain loop, MosaicML Composer, and the recipe fashion_mnist_fast.

Every contender starts from the same architecture and from tensors in memory, and trains for a fixed schedule. The clock
runs from building the model to the last step; imports, reading the files and scoring are outside it. --holdout scores
on the last 5,000 training images instead of the test set, and --tune searches for the plain loop's settings there.
"""

from __future__ import annotations

import argparse
import copy
import gzip
import importlib
import itertools
import time
from pathlib import Path
from typing import Any

import _harness
import _tuning
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

TARGET, HOLDOUT = 92.5, 5000
LABELS = {
    "composer": "Composer",
    "plain": "Plain loop",
    "mosaicml": "MosaicML Composer",
    "mosaicml resizing": "MosaicML Composer with ProgressiveResizing",
}
SGD = {"momentum": 0.9, "nesterov": True}
BASELINE = {
    "optimizer": "AdamW",
    "lr": 0.01,
    "weight_decay": 0.01,
    "beta2": 0.99,
    "batch": 64,  # 32 scores the same, and takes half as long again
    "smoothing": 0.1,
    "logit_scale": 8.0,
    "init_scale": 1.0,
    "warm_up": 100,
    "decay": 0.7,
    "bf16": "auto",
}
SETTINGS = {
    "composer": {"epochs": None},  # the recipe's own
    "plain": {**BASELINE, "epochs": 3},
    "mosaicml": {**BASELINE, "epochs": 3},
    "mosaicml resizing": {**BASELINE, "epochs": 4},
}
FIRST_TRIAL = {**BASELINE, "lr": 0.02, "weight_decay": 0.03, "beta2": 0.999, "logit_scale": 4.0, "epochs": 2}
MOVES = [
    [{"lr": 0.01}, {"lr": 0.04}],
    [{"batch": 32}, {"batch": 128}],
    [{"weight_decay": 0.01}, {"weight_decay": 0.1}],
    [{"logit_scale": 2.0}, {"logit_scale": 8.0}],
    [{"smoothing": 0.2}, {"beta2": 0.99}],
    [{"decay": 0.4}, {"decay": 0.95}],
    [{"init_scale": 0.3}, {"warm_up": 300}],
    [{"optimizer": "SGD", "lr": rate, "weight_decay": 5e-4} for rate in (0.1, 0.2)],
]
ABLATIONS = {
    "without Muon": {"optimizer.SGD": {"lr": 0.2, "weight_decay": 5e-4, **SGD}, "scheduler.t_warmup": "0.2dur"},
    "without bf16": {"trainer.precision": "fp32"},
    **{
        f"without {method}": {f"algorithms.{method}": None}
        for method in ("ImportanceSampling", "ProgressiveResizing", "LabelSmoothing", "ChannelsLast")
    },
}
Split = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*normed(width_in, width, 3, stride), nn.ReLU(True), *normed(width, width, 3, 1))
        self.shortcut = nn.Sequential(*normed(width_in, width, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.body(inputs).add_(self.shortcut(inputs)).relu_()


def normed(width_in: int, width: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(width_in, width, size, stride, size // 2, bias=False), nn.BatchNorm2d(width)]


class ResNet8(nn.Sequential):
    def __init__(self, settings: argparse.Namespace, channels: int = 1) -> None:
        blocks = [Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
        super().__init__(*normed(channels, 16, 3, 1), nn.ReLU(True), *blocks, *head)
        self.logit_scale = settings.logit_scale
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data *= settings.init_scale

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images) * self.logit_scale


def read(options: argparse.Namespace) -> tuple[Split, Split]:
    def split(prefix: str) -> Split:
        def idx(name: str, header: int) -> Tensor:
            content = gzip.decompress((options.root / f"{prefix}-{name}-ubyte.gz").read_bytes())
            return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

        images = (idx("images-idx3", 16).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353
        return images.to(_harness.device()), idx("labels-idx1", 8).long().to(_harness.device())

    images, labels = split("train")
    kept = 2000 if options.quick else len(labels) - HOLDOUT * options.holdout
    return (images[:kept], labels[:kept]), (images[-HOLDOUT:], labels[-HOLDOUT:]) if options.holdout else split("t10k")


class Batches:
    """Shuffled batches of tensors in memory, with no cost per sample."""

    def __init__(self, data: Split, batch_size: int) -> None:
        self.data, self.batch_size = data, batch_size

    def __len__(self) -> int:
        return len(self.data[1]) // self.batch_size

    def __iter__(self) -> Any:
        for rows in torch.randperm(len(self.data[1])).split(self.batch_size)[: len(self)]:
            yield self.data[0][rows], self.data[1][rows]


def optimization(net: nn.Module, steps: int, settings: argparse.Namespace) -> tuple[Any, Any]:
    """Return a baseline's optimizer and scheduler."""
    own = SGD if settings.optimizer == "SGD" else {"betas": (0.9, settings.beta2)}
    kind = getattr(torch.optim, settings.optimizer)
    optimizer = kind(net.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True, **own)
    factor = _tuning.trapezoid(steps, settings.warm_up, settings.decay)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


def plain(data: Split, settings: argparse.Namespace) -> Any:
    _harness.keep_freed_memory()
    bf16 = _harness.has_bf16() if settings.bf16 == "auto" else settings.bf16
    yield
    net = ResNet8(settings).to(_harness.device(), memory_format=torch.channels_last)
    yield net
    batches = Batches(data, settings.batch)
    steps = round(settings.epochs * len(batches))
    optimizer, scheduler = optimization(net, steps, settings)
    for images, labels in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), steps):
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(net(images), labels, label_smoothing=settings.smoothing)
        loss.backward()
        optimizer.step()
        scheduler.step()


def mosaicml(data: Split, seed: int, settings: argparse.Namespace, resizing: bool) -> Any:
    from composer import Trainer
    from composer.algorithms import ChannelsLast, LabelSmoothing, ProgressiveResizing
    from composer.models import ComposerClassifier

    _harness.keep_freed_memory()
    yield
    net = ResNet8(settings)
    yield net
    batches = Batches(data, settings.batch)
    steps = round(settings.epochs * len(batches))
    optimizer, scheduler = optimization(net, steps, settings)
    sizes = [ProgressiveResizing(delay_fraction=0.35, finetune_fraction=0.3, size_increment=2)] if resizing else []
    Trainer(
        model=ComposerClassifier(net, num_classes=10),
        train_dataloader=batches,
        optimizers=optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        algorithms=[ChannelsLast(), LabelSmoothing(settings.smoothing), *sizes],
        max_duration=f"{steps}ba",
        precision="amp_bf16" if torch.cuda.is_available() else "fp32",  # it refuses bf16 on a CPU
        progress_bar=False,
        seed=seed,
    ).fit()


def composer(data: Split, seed: int, options: argparse.Namespace, changes: dict[str, Any]) -> Any:
    from composer_recipes import build_trainer, load_recipe, resolve

    holdout = 60_000 - len(data[1])
    settings = {"data.root": str(options.root), "data.holdout": holdout or None, "data.eval_split": False}
    settings |= {"trainer.seed": seed, **changes}
    if epochs := _tuning.settings(SETTINGS["composer"], options).epochs:
        settings["trainer.max_duration"] = f"{round(epochs * len(data[1]))}sp"
    recipe = resolve(load_recipe("fashion_mnist_fast").override(settings))
    importlib.import_module("torchmetrics")
    yield
    trainer = build_trainer(recipe, progress_bar=False)  # this also reads the training files again, on the clock
    yield trainer.state.model.module
    trainer.fit()


class Work:
    """Counts the multiply-adds of every convolution's forward pass. Training takes three times as many."""

    def __init__(self) -> None:
        self.flop = 0.0
        self.handle = nn.modules.module.register_module_forward_hook(self)

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if type(module) is nn.Conv2d:
            self.flop += 3 * 2 * output.numel() * module.weight.numel() / module.out_channels


class Snapshots:
    """Copies the weights at every 50th update, so that the curve can be scored after the clock has stopped."""

    def __init__(self, net: nn.Module, began: float) -> None:
        self.net, self.began, self.updates = net, began, 0
        self.taken: list[tuple[float, dict[str, Tensor]]] = []
        register_optimizer_step_post_hook(self)

    def __call__(self, *_: Any) -> None:
        self.updates += 1
        if self.updates % 50 == 0:
            self.taken.append((time.perf_counter() - self.began, copy.deepcopy(self.net.state_dict())))

    def curve(self, test: Split) -> list[tuple[float, float]]:
        points = []
        for seconds, weights in self.taken[1 :: max(len(self.taken) // 8, 1)]:
            self.net.load_state_dict(weights)
            points.append((seconds, accuracy(self.net, test)))
        return points


@torch.no_grad()
def accuracy(net: nn.Module, test: Split) -> float:
    guesses = torch.cat([net.eval()(chunk).argmax(dim=1) for chunk in test[0].split(250)])
    return 100 * (guesses == test[1]).float().mean().item()


def measure(contender: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    train, test = read(options)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports a second half of torch
    torch.manual_seed(seed)
    if contender == "plain":
        run = plain(train, _tuning.settings(SETTINGS[contender], options))
    elif contender.startswith("mosaicml"):
        run = mosaicml(train, seed, _tuning.settings(SETTINGS[contender], options), contender.endswith("resizing"))
    else:
        run = composer(train, seed, options, ABLATIONS.get(contender, {}))
    next(run)  # imports
    work, began = Work(), time.perf_counter()
    snapshots = Snapshots(net := next(run), began)
    next(run, None)  # trains
    _harness.synchronize()
    seconds, flop, final = time.perf_counter() - began, work.flop, accuracy(net, test)
    peak = _harness.matmul_peak("bfloat16" if _harness.has_bf16() else "float32") / 1e9
    curve = [*snapshots.curve(test), (seconds, final)] if options.plot and seed == 0 else []
    return {
        "seconds": seconds,
        "accuracy": final,
        "GFLOP/s": flop / seconds / 1e9,
        "peak GFLOP/s": peak,
        "curve": curve,
    }


def plot(runs: _harness.Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Seconds", ylabel="Test accuracy, %", ylim=(70, 94))
    axes.axhline(TARGET, color="grey", linestyle=":", label=f"{TARGET}%")
    for name, own in runs.items():
        (line,) = axes.plot(*zip(*own[0]["curve"], strict=True), label=LABELS.get(name, name))
        axes.scatter([run["seconds"] for run in own], [run["accuracy"] for run in own], 14, color=line.get_color())
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = _harness.parser(__doc__)
    _harness.add_data_options(parser, "root")
    _tuning.add_options(parser, [*LABELS, *ABLATIONS])
    parser.add_argument("--plot", type=Path, help="a picture to write, of accuracy against time")
    parser.add_argument("--ablate", action="store_true", help="run the recipe without each ingredient instead")
    options = _harness.parse(parser, measure)
    if options.tune:
        _tuning.search("plain", FIRST_TRIAL, MOVES, lambda run: 100 - run["accuracy"])
        return
    groups = [list(ABLATIONS)] if options.ablate else [["composer", "plain"], ["mosaicml", "mosaicml resizing"]]
    runs = _harness.in_turn(options, *(_tuning.chosen(options, names) for names in groups))
    if options.plot:
        plot(runs, options.plot)
    _harness.report_race(options, runs, lambda own: _harness.median(own, "accuracy") >= TARGET)


if __name__ == "__main__":
    main()
