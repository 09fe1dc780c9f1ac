"""A fine-tuning job: what was found, and the recipe that trains on it."""

from __future__ import annotations

import functools
import hashlib
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from composer_core.advice import Advice, Situation
from composer_core.device import get_device
from composer_core.reproducibility import seed_context
from composer_core.state import State
from composer_finetune._finding import Found, find_labelled
from composer_finetune._loading import SampleLoader
from composer_finetune._model import Pretrained
from composer_finetune._planning import recipe_of, seconds_of_forward
from composer_finetune._report import Outcome, sections_of, write_page
from composer_finetune._run import Run, keep_best_model
from composer_finetune._scoring import metrics_of, score
from composer_finetune._sources.base import Source
from composer_finetune._sources.opening import full_name, open_source
from composer_finetune._splitting import prepare
from composer_finetune._task import Task, infer_task
from composer_recipes import Recipe
from composer_recommend import ask_rules

_IMBALANCE = 4  # the largest class over the smallest, from which the loss is weighted
_TRIAL_SAMPLES = 16


@dataclass(frozen=True)
class Job:
    """A model and the data that was found for it. ``name`` and ``size`` are what ``source`` was opened with."""

    name: str
    size: int | None
    source: Source
    root: Path
    found: Found
    task: Task
    balance: bool = True

    @classmethod
    def find(
        cls, name: str, root: Path, size: int | None, kind: str | None, input: Any, label: Any, balance: bool = True
    ) -> Job:
        source = open_source(name, size)
        found = find_labelled(root, source.takes_images, input, label)
        if not (labels := [sample.label for sample in found.splits.get("train", ())]):
            raise ValueError(" Left out: ".join([f"{root} has no labelled sample to train on.", *found.notes()]))
        task = infer_task(labels, kind, are_names=not found.label)
        if alike := task.alike():
            warnings.warn(
                f"The classes {alike} differ only in case or a full stop. If they are one, spell them alike.",
                stacklevel=3,
            )
        prepare(found, task, source.takes_images)
        return cls(name, size, source, root, found, task, balance)

    def digest(self) -> str:
        """Return a digest of the samples that steer training."""
        samples = [*self.found.splits["train"], *self.found.splits["val"]]
        rows = [(one.name if self.source.takes_images else one.inputs, one.label) for one in samples]
        return hashlib.sha256(ascii(rows).encode()).hexdigest()

    @functools.cached_property
    def _labels(self) -> torch.Tensor:
        return self.task.encode([sample.label for sample in self.found.splits["train"]])

    def counts(self) -> torch.Tensor:
        """Return the training samples of each class."""
        is_multi = self.task.kind == "multilabel"
        return self._labels.sum(dim=0).long() if is_multi else self._labels.bincount(minlength=self.task.outputs)

    def _for_the_labels(self) -> list[Advice]:
        if self.task.kind == "regression":
            scale = {
                "model.mean": float(self._labels.mean()),
                "model.std": float(self._labels.std(correction=0)) or 1.0,
            }
            return [Advice("Learn the labels standardised, and predict them in their own unit.", scale)]
        counts, samples = self.counts().clamp_min(1).double(), len(self._labels)
        if not self.balance or counts.max() < _IMBALANCE * counts.min():
            return []
        reason = f"Weigh rare classes up, since the largest has {counts.max() / counts.min():.0f} times the smallest."
        if self.task.kind == "multilabel":
            weights, metric = ((samples - counts) / counts).sqrt().clamp_min(1), "MacroF1"
        else:
            weights, metric = samples / len(counts) / counts, "BalancedAccuracy"
        rounded = [float(f"{weight:.4g}") for weight in weights.tolist()]
        return [Advice(reason, {"model.class_weights": rounded, "trainer.save_best_metric": metric})]

    def advice(self, budget: float | None, device: str | None) -> list[Advice]:
        """Return how to train, which leaves the random state as it is."""
        samples, chosen = self.found.splits["train"], get_device(device)
        trial = samples[:: max(len(samples) // _TRIAL_SAMPLES, 1)][:_TRIAL_SAMPLES]
        with seed_context(0):
            model, began = Pretrained(self.source, self.task), time.perf_counter()
            (batch,) = SampleLoader(trial, self.source, self.task, len(trial), training=False)
            loading = time.perf_counter() - began

            @functools.cache
            def time_forward() -> float:
                return (loading + seconds_of_forward(model, batch, chosen)) * len(samples) / len(trial)

            situation = Situation(
                model=model,
                batch=batch,
                samples=len(samples),
                task=self.task.kind,
                is_pretrained=True,
                is_embedding_model=self.source.is_embedding_model,
                device=chosen.torch_device.type,
                budget=budget,
                time_forward=time_forward,
            )
            advice = [*ask_rules(situation), *self._for_the_labels()]
        if budget is not None:
            reason = f"Stop after {budget:g} s of training at the latest."
            if time_forward() > budget:
                reason += f" One pass over the data comes first, and will take about {time_forward():.0f} s."
            advice.append(Advice(reason, {"callbacks.TimeLimit": {"seconds": budget}}))
        return advice

    def recipe(self, advice: list[Advice], seed: int) -> Recipe:
        """Return the ordinary recipe that does it."""
        name = full_name(self.name)
        shared = {"task": self.task.kind, "classes": list(self.task.classes), "size": self.size}
        columns = {"input": self.found.input, "label": self.found.label, "separator": self.task.separator}
        data = {"root": str(self.root.resolve()), "eval_split": "val", "model": name, **shared, **columns}
        model = {"pretrained": {"name": name, **shared}}
        return recipe_of(model, {"labelled_data": data}, seed, next(iter(metrics_of(self.task))), advice)

    def finish(self, folder: Path, best: State) -> Outcome:
        """Keep the best model, and only then look at the test split."""
        keep_best_model(folder, best, folder)
        split = "test" if "test" in self.found.splits else "val"
        samples = self.found.splits[split]
        outputs = Run(folder).outputs([sample.inputs for sample in samples])
        metrics = score(self.task, outputs, self.task.encode([sample.label for sample in samples]))
        outcome = Outcome(metrics, split, len(samples), self.found.left_out)
        sections = sections_of(self.task, samples, outputs, self.source.takes_images)
        write_page(folder, self.describe(), outcome, **sections)
        return outcome

    def describe(self) -> list[tuple[str, str]]:
        """Return what was found, as headings and lines."""
        found, task = self.found, self.task
        what = "images" if self.source.takes_images else "pairs of texts" if len(found.input) == 2 else "texts"
        sizes = ", ".join(
            f"{len(found.splits[split]):,} {split}" for split in ("train", "val", "test") if split in found.splits
        )
        lines = [("Model", self.name), ("Data", f"{what} in {self.root}: {sizes}")]
        if found.label:
            lines.append(("Columns", f"input {', '.join(found.input)}; label {', '.join(found.label)}"))
        if task.classes:
            counts = [f"{name} ({count:,})" for name, count in zip(task.classes, self.counts().tolist(), strict=True)]
            lines.append(
                ("Task", f"{task.kind}, {len(counts)} classes: {', '.join(counts[:8])}{', ...' * (len(counts) > 8)}")
            )
        else:
            lines.append(("Task", f"regression, from {self._labels.min():g} to {self._labels.max():g}"))
        return lines + [("Left out", note) for note in found.notes()]
