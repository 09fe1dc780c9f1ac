"""Each kind of task's metrics. The first is the run's score."""

from __future__ import annotations

from torch import Tensor
from torchmetrics import Metric, classification, regression

from composer_core.metrics import CrossEntropy
from composer_finetune._task import Task


def metrics_of(task: Task) -> dict[str, Metric]:
    count = task.outputs
    if task.kind == "regression":
        errors = {"RMSE": regression.MeanSquaredError(squared=False), "MAE": regression.MeanAbsoluteError()}
        return {"R2": regression.R2Score(), **errors}
    if task.kind == "multilabel":
        f1 = {f"{mean.title()}F1": classification.MultilabelF1Score(count, average=mean) for mean in ("micro", "macro")}  # type: ignore[arg-type]
        return {**f1, "ExactMatch": classification.MultilabelExactMatch(count)}
    binary = {"AUROC": classification.BinaryAUROC(), "F1": classification.BinaryF1Score()}
    return {
        "Accuracy": classification.MulticlassAccuracy(count, average="micro"),
        "BalancedAccuracy": classification.MulticlassAccuracy(count, average="macro"),
        **(binary if task.kind == "binary" else {"MacroF1": classification.MulticlassF1Score(count)}),
        "CrossEntropy": CrossEntropy(),
    }


def update(metric: Metric, task: Task, outputs: Tensor, labels: Tensor) -> None:
    """Add logits, or values in the labels' unit. torchmetrics would take small logits for probabilities."""
    if task.kind == "multilabel":
        metric.update(outputs.sigmoid(), labels.long())
    elif type(metric).__name__.startswith("Binary"):
        metric.update(outputs.softmax(dim=1)[:, 1], labels)
    else:
        metric.update(outputs, labels)


def score(task: Task, outputs: Tensor, labels: Tensor) -> dict[str, float]:
    metrics = metrics_of(task)
    for metric in metrics.values():
        update(metric, task, outputs, labels)
    return {name: float(metric.compute()) for name, metric in metrics.items()}
