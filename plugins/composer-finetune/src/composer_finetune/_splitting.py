"""A data set's training, validation and test samples."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence

from composer_finetune._finding import Found, Sample
from composer_finetune._task import Task

_SHARE, _MOST = 0.1, 1000
_QUANTILES = 10


def prepare(found: Found, task: Task, of_images: bool) -> None:
    """Leave out the labels that do not fit the task, and hold out a validation split if there is none."""
    keep_scorable(found, task)
    if "val" not in found.splits and "train" in found.splits:
        found.splits["train"], found.splits["val"] = _hold_out(found.splits["train"], task, of_images)
    if not (found.splits.get("train") and found.splits.get("val")):
        left_out = "".join(f" Left out: {note}." for note in found.notes())
        raise ValueError(f"There are too few labelled samples to train on some and validate on others.{left_out}")


def keep_scorable(found: Found, task: Task) -> None:
    splits, found.splits = found.splits, {}
    faults = {label: task.fault(label) for label in {sample.label for one in splits.values() for sample in one}}
    for split, samples in splits.items():
        for sample in samples:
            found.add(split, sample, faults[sample.label])


def _hold_out(samples: list[Sample], task: Task, of_images: bool) -> tuple[list[Sample], list[Sample]]:
    """Take the same share of each stratum, by a lot that follows from the text or the file's name.

    So the order of the rows does not matter, and copies of a text stay on one side. Each stratum keeps a sample.
    """
    lots = [_lot(sample.name.replace("\\", "/") if of_images else "\n".join(sample.inputs)) for sample in samples]
    strata: dict[object, set[bytes]] = {}
    for stratum, lot in zip(_strata(samples, task), lots, strict=True):
        strata.setdefault(stratum, set()).add(lot)
    share, held = min(_SHARE, _MOST / len(samples)), set[bytes]()
    for members in strata.values():
        held.update(sorted(members)[: min(max(round(share * len(members)), len(members) > 2), len(members) - 1)])
    pairs = list(zip(samples, lots, strict=True))
    return [sample for sample, lot in pairs if lot not in held], [sample for sample, lot in pairs if lot in held]


def _strata(samples: list[Sample], task: Task) -> Sequence[object]:
    """Return each sample's class, its rarest label, or the quantile of its value."""
    if task.kind == "regression":
        ranks = task.encode([sample.label for sample in samples]).flatten().unique(return_inverse=True)[1]
        return (ranks * min(_QUANTILES, len(samples) // 10) // (int(ranks.max()) + 1)).tolist()
    names = [task.names(sample.label) for sample in samples]
    counts = Counter(name for own in names for name in own)
    return [min(own, key=lambda name: (counts[name], name), default=None) for own in names]


def _lot(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="surrogateescape")).digest()
