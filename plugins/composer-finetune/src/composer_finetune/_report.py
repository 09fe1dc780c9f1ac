"""A run's report, as one HTML file."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from composer_core.file_helpers import written_whole
from composer_data_vision.files import read_photo
from composer_finetune._finding import Sample
from composer_finetune._task import Task

_MOST_MISTAKES, _MOST_IN_A_TABLE = 24, 20
_THUMBNAIL = (224, 224)


class Outcome(NamedTuple):
    """The best model's metrics on the ``samples`` of ``split``, and the names of those left out by reason."""

    metrics: dict[str, float]
    split: str
    samples: int
    left_out: dict[str, list[str]]


def write_page(folder: Path, facts: list[tuple[str, str]], outcome: Outcome, **sections: Any) -> None:
    """Write ``report.html``."""
    curves = folder / "curves.png"
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = pages.get_template("report.html.jinja").render(
        title=folder.resolve().name,
        facts=facts,
        curves=_inline(curves.read_bytes(), "png") if curves.exists() else None,
        recipe=(folder / "recipe.toml").read_text(encoding="utf-8"),
        **outcome._asdict(),
        **sections,
    )
    with written_whole(folder / "report.html") as partial:
        partial.write_text(page, encoding="utf-8", errors="xmlcharrefreplace")


def sections_of(task: Task, samples: list[Sample], outputs: Tensor, of_images: bool) -> dict[str, Any]:
    """Return what the page shows of a classifier or a regression, from the model's outputs for these samples."""
    labels = task.encode([sample.label for sample in samples])
    mistakes = []
    for at in _worst(task, outputs, labels):
        ((prediction, confidence),) = task.decode(outputs[at : at + 1])
        picture = _thumbnail(samples[at].inputs[0]) if of_images else None
        label = ", ".join(task.names(samples[at].label)) if task.classes else samples[at].label
        shown = ", ".join(prediction) if isinstance(prediction, list) else prediction
        mistakes.append(
            {"sample": samples[at], "picture": picture, "label": label, "prediction": shown, "confidence": confidence}
        )
    sections = _of_classes(task, outputs, labels) if task.classes else {"scatter": _scatter(outputs, labels)}
    return {"mistakes": mistakes, **sections}


def _worst(task: Task, outputs: Tensor, labels: Tensor) -> list[int]:
    """Return the wrong samples with the largest losses."""
    if task.kind == "regression":
        losses = (outputs - labels).abs().flatten()
    elif task.kind == "multilabel":
        losses = functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none").sum(dim=1)
        losses *= ((outputs > 0) != labels).any(dim=1)
    else:
        losses = functional.cross_entropy(outputs, labels, reduction="none") * (outputs.argmax(dim=1) != labels)
    return [at for at in losses.argsort(descending=True)[:_MOST_MISTAKES].tolist() if losses[at] > 0]


def _of_classes(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
    count, parts = task.outputs, dict[str, Any]()
    if task.kind == "multilabel":
        hits, predicted, actual = ((outputs > 0) * labels).sum(dim=0), (outputs > 0).sum(dim=0), labels.sum(dim=0)
    else:
        guesses = outputs.argmax(dim=1)
        hits, predicted, actual = (
            one.bincount(minlength=count) for one in (labels[guesses == labels], guesses, labels)
        )
        parts = _confusion(task.classes, labels, guesses)
    scores = torch.stack([hits / predicted, hits / actual, 2 * hits / (predicted + actual)], dim=1).tolist()
    rows = zip(task.classes, actual.long().tolist(), scores, strict=True)
    return {"by_class": list(rows), **parts}


def _confusion(classes: tuple[str, ...], labels: Tensor, guesses: Tensor) -> dict[str, Any]:
    """Return the whole matrix of a few classes, or the part with the classes that are confused most."""
    wrong = torch.cat([labels[labels != guesses], guesses[labels != guesses]]).bincount(minlength=len(classes))
    shown = wrong.argsort(descending=True, stable=True)[:_MOST_IN_A_TABLE].sort().values.tolist()
    rows = [(classes[row], guesses[labels == row].bincount(minlength=len(classes))[shown].tolist()) for row in shown]
    return {"confusion": rows, "class_count": len(classes)}


def _scatter(outputs: Tensor, labels: Tensor) -> str:
    figure, file = Figure(figsize=(4.5, 4.2), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot(xlabel="Label", ylabel="Prediction")
    axes.scatter(labels.flatten(), outputs.flatten(), s=8, alpha=0.5)
    axes.axline((float(labels.mean()),) * 2, slope=1, color="grey", linewidth=1)  # type: ignore[arg-type]
    figure.savefig(file, dpi=110)
    return _inline(file.getvalue(), "png")


def _thumbnail(path: str) -> str:
    photo, file = read_photo(path), io.BytesIO()
    photo.thumbnail(_THUMBNAIL)
    photo.save(file, "JPEG")
    return _inline(file.getvalue(), "jpeg")


def _inline(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
