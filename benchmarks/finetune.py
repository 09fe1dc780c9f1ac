"""Fine-tuning a pretrained model: the bare `composer finetune`, full fine-tuning in a plain loop, and a linear probe.

The clock runs from opening the model and reading the data to the end of training, without imports and without scoring
the test split. The plain loop decodes its images once, and batches texts of like length together. --holdout scores it
on the validation split, where --tune searches for its settings.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import _harness
import _tuning
import torch
from torch.nn import functional

import composer
from composer.functional import fit_linear, group_by_length

TASKS = {  # the model, its size, and the plain loop's settings
    "resnet": ("timm/resnet18.a1_in1k", 128, {"lr": 2e-3, "batch": 64, "epochs": 3}),
    "dinov2": ("facebook/dinov2-small", 112, {"lr": 3e-5, "batch": 32, "epochs": 2}),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", None, {"lr": 3e-4, "batch": 32, "epochs": 4}),
    "distilbert": ("distilbert/distilbert-base-uncased", None, {"lr": 2e-4, "batch": 32, "epochs": 4}),
}


def settings_of(options):
    return {**TASKS[options.task][2], "smoothing": 0.1, "decay": 0.7}


def encoded(job, splits):
    """Return a function from rows to a batch on the device, with the labels and the texts' lengths."""
    samples = [sample for split in splits for sample in job.found.splits[split]]
    labels, inputs = (
        job.task.encode([sample.label for sample in samples]),
        job.source.encode([s.inputs for s in samples]),
    )
    lengths = inputs["attention_mask"].sum(dim=1) if "attention_mask" in inputs else None

    def batch_of(rows):
        if lengths is None:
            return {
                "pixel_values": inputs["pixel_values"][rows].to(_harness.device(), memory_format=torch.channels_last)
            }
        return {key: one[rows, : lengths[rows].max()].to(_harness.device()) for key, one in inputs.items()}

    return batch_of, labels.to(_harness.device()), lengths


def autocast():
    return torch.autocast(_harness.device(), torch.bfloat16, enabled=_harness.has_bf16())


@torch.no_grad()
def logits_of(job, network, batch_of, count, lengths):
    order = torch.arange(count) if lengths is None else lengths.argsort()
    with autocast():
        return torch.cat([job.source.logits(network.eval(), batch_of(rows)) for rows in order.split(64)]), order


def fine_tune(job, network, data, settings):
    batch_of, labels, lengths = data
    steps = round(settings.epochs * (len(labels) // settings.batch))
    optimizer = torch.optim.AdamW(network.train().parameters(), settings.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _tuning.trapezoid(steps, steps // 10 + 1, settings.decay))
    while scheduler.last_epoch < steps:
        batches = torch.randperm(len(labels)).split(settings.batch)[: len(labels) // settings.batch]
        for rows in list(batches if lengths is None else group_by_length(batches, lengths))[
            : steps - scheduler.last_epoch
        ]:
            with autocast():
                logits = job.source.logits(network, batch_of(rows))
                loss = functional.cross_entropy(logits, labels[rows], label_smoothing=settings.smoothing)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def probe(job, network, data):
    batch_of, labels, lengths = data
    head, features = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)][-1], []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        _, order = logits_of(job, network, batch_of, len(labels), lengths)
    fit_linear(head, torch.cat(features), labels[order], functional.cross_entropy)


def baseline(contender, options):
    from composer_finetune._job import Job  # so that all read the same samples in the same way

    _harness.keep_freed_memory()
    began, (name, size, _) = time.perf_counter(), TASKS[options.task]
    job = Job.find(name, options.data, size, None, (), ())
    network = job.source.network(job.task).to(_harness.device(), memory_format=torch.channels_last)
    data = encoded(job, ["train"] if options.holdout else ["train", "val"])
    if contender == "probe":
        probe(job, network, data)
    else:
        settings = settings_of(options) | ({"epochs": 0.1} if options.quick else {})
        fine_tune(job, network, data, _tuning.settings(settings, options))
    _harness.synchronize()
    seconds = time.perf_counter() - began
    batch_of, labels, lengths = encoded(job, ["val" if options.holdout else "test"])
    logits, order = logits_of(job, network, batch_of, len(labels), lengths)
    return {"seconds": seconds, "accuracy": 100 * (logits.argmax(dim=1) == labels[order]).float().mean().item()}


def ours(seed, options):
    from composer_finetune import _finetuning

    (name, size, _), trained = TASKS[options.task], []
    finish = _finetuning._finish
    _finetuning._finish = lambda *arguments: (trained.append(time.perf_counter()), finish(*arguments))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        began, short = time.perf_counter(), {"trainer.max_duration": "2ba"} if options.quick else {}
        summary = composer.finetune(name, options.data, folder, size=size, seed=seed, settings=short).summary
    return {"seconds": trained[0] - began, "accuracy": 100 * summary["score"]}


def measure(contender, seed, options):
    from composer_finetune._sources.opening import open_source
    from composer_finetune._task import Task

    open_source(*TASKS[options.task][:2]).network(Task("regression"))  # the download and the imports
    torch.optim.SGD([torch.zeros(1)])
    composer.finetune, composer.Trainer, composer.algorithms.FeatureCache  # noqa: B018
    torch.manual_seed(seed)
    return ours(seed, options) if contender == "composer" else baseline(contender, options)


def main():
    parser = _harness.parser(__doc__)
    parser.add_argument("--task", choices=TASKS, help="the model")
    parser.add_argument("--data", type=Path, help="class folders or tables, with a test split")
    _tuning.add_options(parser, ["composer", "plain", "probe"])
    options = _harness.parse(parser, measure)
    if options.task is None or options.data is None:
        print("Leaving out fine-tuning: pass --task and --data (see docs/benchmarks.md).")
    elif options.tune:
        start = settings_of(options)
        moves = [[{key: start[key] * factor} for factor in (0.5, 2)] for key in ("lr", "smoothing")]
        moves.append([{"batch": start["batch"] // 2}, {"batch": start["batch"] * 2}])
        _tuning.search("plain", start, moves, lambda run: 100 - run["accuracy"])
    else:
        runs = _harness.in_turn(options, _tuning.chosen(options, ["composer", "plain", "probe"]))
        target = _harness.median(runs["plain"], "accuracy") - 0.5 if "plain" in runs else 0
        _harness.report_race(options, runs, lambda own: _harness.median(own, "accuracy") >= target)


if __name__ == "__main__":
    main()
