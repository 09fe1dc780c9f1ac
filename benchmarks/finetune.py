"""Fine-tuning a pretrained model: the bare `composer finetune`, tuned full fine-tuning, and a linear probe.

The clock runs from opening the model and reading the data to the end of training, without imports and without scoring
the test split. Only ours holds out a validation split and evaluates on it, and that time counts. --holdout scores on a
fifth of the training data, where --tune searches for the baselines' settings.
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import _finetune_data
import _harness
import _tuning
import torch
from torch.nn import functional

TASKS = {  # the model, its size, the training rows, and the baselines
    "resnet": ("timm/resnet18.a1_in1k", 128, None, ["plain", "fastai"]),
    "dinov2": ("facebook/dinov2-small", 112, None, ["plain"]),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", None, None, ["grouped", "trainer"]),
    "distilbert": ("distilbert/distilbert-base-uncased", None, 3000, ["grouped", "trainer"]),
}
STARTS = {  # of the search
    "resnet": {"lr": 4e-3, "batch": 32, "epochs": 2, "smoothing": 0.1},
    "dinov2": {"lr": 3e-5, "batch": 32, "epochs": 1, "smoothing": 0.1},
    "minilm": {"lr": 4e-4, "batch": 64, "epochs": 3, "smoothing": 0.1},
    "distilbert": {"lr": 2e-4, "batch": 32, "epochs": 2, "smoothing": 0.1},
    "fastai": {"lr": 1e-2, "batch": 32, "epochs": 2, "smoothing": 0.1},
}
FOUND = {
    "resnet": {"lr": 2e-3, "batch": 64, "epochs": 3.3},
    "minilm": {"lr": 8e-4},
    "distilbert": {"lr": 4e-4},
    "fastai": {"epochs": 3},
}
SETTINGS = {name: start | FOUND.get(name, {}) for name, start in STARTS.items()}


def autocast():
    return torch.autocast(_harness.device(), torch.bfloat16, enabled=_harness.has_bf16())


class Encoded:
    """Splits as our sources preprocess them, once. Indexing gives a batch on the device, without needless padding."""

    def __init__(self, job, *splits):
        samples = [sample for split in splits for sample in job.found.splits[split]]
        self.labels = job.task.encode([sample.label for sample in samples]).to(_harness.device())
        self.inputs = job.source.encode([sample.inputs for sample in samples])
        self.lengths = self.inputs["attention_mask"].sum(dim=1) if "attention_mask" in self.inputs else None
        self.by_length = torch.arange(len(samples)) if self.lengths is None else self.lengths.argsort()

    def __getitem__(self, rows):
        if self.lengths is None:
            images = self.inputs["pixel_values"][rows]
            return {"pixel_values": images.to(_harness.device(), memory_format=torch.channels_last)}
        return {key: one[rows, : self.lengths[rows].max()].to(_harness.device()) for key, one in self.inputs.items()}


@torch.no_grad()
def logits_of(job, network, data):
    with autocast():
        return torch.cat([job.source.logits(network.eval(), data[rows]) for rows in data.by_length.split(64)])


def plain(job, network, data, settings, _seed):
    """Train every layer on images that are decoded once, and mirrored at random."""
    per_epoch = len(data.labels) // settings.batch
    steps = round(settings.epochs * per_epoch)
    optimizer = torch.optim.AdamW(network.train().parameters(), settings.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _tuning.trapezoid(steps, steps // 10 + 1, 0.7))
    while (left := steps - scheduler.last_epoch) > 0:
        for rows in torch.randperm(len(data.labels)).split(settings.batch)[: min(per_epoch, left)]:
            batch = data[rows]
            batch["pixel_values"][::2] = batch["pixel_values"][::2].flip(3)
            with autocast():
                logits = job.source.logits(network, batch)
                loss = functional.cross_entropy(logits, data.labels[rows], label_smoothing=settings.smoothing)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def trainer(job, network, data, settings, seed, sampling="random"):
    """Train every layer with Hugging Face's Trainer, which pads each batch to its longest text."""
    import transformers

    samples = [
        {key: one[row, :length].tolist() for key, one in data.inputs.items()} | {"label": label}
        for row, (length, label) in enumerate(zip(data.lengths.tolist(), data.labels.tolist(), strict=True))
    ]
    arguments = transformers.TrainingArguments(
        str(job.root / "trainer"),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch,
        learning_rate=settings.lr,
        warmup_steps=0.1,
        label_smoothing_factor=settings.smoothing,
        optim="adamw_torch_fused",
        train_sampling_strategy=sampling,
        bf16=_harness.has_bf16(),
        use_cpu=_harness.device() == "cpu",
        seed=seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(job.name))
    transformers.Trainer(network, arguments, collator, samples).train()


def grouped(*arguments):
    trainer(*arguments, sampling="group_by_length")


def probe(job, network, data, _settings, _seed):
    """Fit the last layer alone, as logistic regression."""
    from composer.functional import fit_linear

    head, features = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)][-1], []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        logits_of(job, network, data)
    fit_linear(head, torch.cat(features), data.labels[data.by_length], functional.cross_entropy)


def baseline(train, name, size, folder, settings, seed):
    from composer_finetune._job import Job  # so that all read the same samples in the same way

    began = time.perf_counter()
    job = Job.find(name, folder, size, None, (), ())
    network = job.source.network(job.task).to(_harness.device(), memory_format=torch.channels_last)
    train(job, network, Encoded(job, "train", "val"), settings, seed)
    _harness.synchronize()
    seconds, test = time.perf_counter() - began, Encoded(job, "test")
    right = logits_of(job, network, test).argmax(dim=1) == test.labels[test.by_length]
    return {"seconds": seconds, "accuracy": 100 * right.float().mean().item()}


def fastai(name, size, folder, settings, seed):
    """Run ``fine_tune``: an epoch for the head, then all layers. fastai's own mixed precision is for CUDA only."""
    from fastai.vision import all as vision

    vision.set_seed(seed)
    began = time.perf_counter()
    loaders = vision.ImageDataLoaders.from_folder(
        folder, valid="test", item_tfms=vision.Resize(size), bs=settings.batch, num_workers=0
    )
    loss = vision.LabelSmoothingCrossEntropyFlat(eps=settings.smoothing)
    learner = vision.vision_learner(loaders, name.removeprefix("timm/"), loss_func=loss, metrics=vision.accuracy)
    learner.model.to(memory_format=torch.channels_last)
    learner.model.forward = autocast()(learner.model.forward)
    learner.model.register_forward_hook(lambda _module, _inputs, logits: logits.float())

    def skip_validation(_):
        raise vision.CancelValidException

    with learner.no_bar(), learner.no_logging():
        skipping = vision.Callback(before_validate=skip_validation)
        learner.fine_tune(max(round(settings.epochs), 1), settings.lr, cbs=skipping)
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "accuracy": 100 * learner.validate()[1]}


def ours(name, size, folder, changes, seed):
    import composer
    from composer_finetune import _finetuning

    composer.Trainer, composer.algorithms.FeatureCache  # noqa: B018  (imports are not timed)
    trained, finish = [], _finetuning._finish
    _finetuning._finish = lambda *arguments: (trained.append(time.perf_counter()), finish(*arguments))
    with tempfile.TemporaryDirectory() as output:
        began = time.perf_counter()
        summary = composer.finetune(name, folder, output, size=size, seed=seed, settings=changes).summary
    return {"seconds": trained[0] - began, "accuracy": 100 * summary["score"]}


def warm_up(contender, name, size):
    """Download the model, and import what the contender will need."""
    torch.optim.SGD([torch.zeros(1)])
    if contender != "fastai":
        from composer_finetune._sources.opening import open_source
        from composer_finetune._task import Task

        open_source(name, size).network(Task("regression"))
    if contender in ("trainer", "grouped"):
        from transformers import Trainer  # noqa: F401


def measure(contender, seed, options):
    name, size, rows, _ = TASKS[options.task]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        data = _finetune_data.prepared(options.data, Path(folder), options.holdout, 500 if options.quick else rows)
        warm_up(contender, name, size)
        torch.manual_seed(seed)
        if contender == "composer":
            return ours(name, size, data, dict(options.set), seed)
        _harness.keep_freed_memory()
        settings = _tuning.settings(SETTINGS.get(contender, SETTINGS[options.task]), options)
        settings.epochs /= 10 if options.quick else 1
        if contender == "fastai":
            return fastai(name, size, data, settings, seed)
        train = {"plain": plain, "trainer": trainer, "grouped": grouped, "probe": probe}[contender]
        return baseline(train, name, size, data, settings, seed)


def tune(contender, options):
    """Try other settings and schedules. The shortest that is within half a point of the best is the one to time."""
    start = STARTS.get(contender, STARTS[options.task])
    rates = [{"lr": start["lr"] / 2}, {"lr": start["lr"] * 2}]
    batch, shorter, longer = (
        {"batch": 96 - start["batch"]},
        *({"epochs": round(start["epochs"] * n / 3, 1)} for n in (2, 5)),
    )
    # For texts and for fastai, the first schedule already takes minutes.
    moves = [rates, [batch], [shorter, longer]] if contender == "plain" else [rates, [batch, shorter]]
    python = options.peers if contender == "fastai" else None
    _tuning.search(contender, start, moves, lambda run: 100 - run["accuracy"], python)


def main():
    parser = _harness.parser(__doc__)
    parser.add_argument("--task", choices=TASKS, help="the model")
    parser.add_argument("--data", type=Path, help="class folders or CSV tables, with the splits train and test")
    _tuning.add_options(parser, ["composer", "plain", "fastai", "trainer", "grouped", "probe"])
    options = _harness.parse(parser, measure)
    if options.task is None or options.data is None:
        print("Leaving out fine-tuning: pass --task and --data (see docs/benchmarks.md).")
        return
    best, *others = TASKS[options.task][3]
    chosen = _tuning.chosen(options, ["composer", best, *others, "probe"])
    if options.tune:
        for contender in (one for one in chosen if one in (best, "fastai")):
            tune(contender, options)
        return
    peers = [one for one in chosen if one == "fastai"]
    runs = _harness.in_turn(options, [one for one in chosen if one not in peers], peers)
    target = _harness.median(runs[best], "accuracy") - 0.5 if best in runs else 0
    _harness.report_race(options, runs, lambda own: _harness.median(own, "accuracy") >= target)


if __name__ == "__main__":
    main()
