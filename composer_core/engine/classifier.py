"""A ComposerModel for any module that maps inputs to class scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from composer_core.basics.batches import get_field
from composer_core.basics.iter_helpers import by_class_name, ensure_tuple
from composer_core.basics.loss import soft_cross_entropy
from composer_core.engine.model import ComposerModel, MetricSpec

if TYPE_CHECKING:
    from torchmetrics import Metric


class ComposerClassifier(ComposerModel):
    """Trains ``module`` on batches whose first field is the inputs and whose second is the labels.

    Args:
        module: Maps inputs to logits ``(N, C, ...)``.
        num_classes: Needed by the default metrics. Defaults to ``module.num_classes``, or else to the width of the
            module's last linear layer.
        train_metrics: A metric, or a list, dict or collection of them. Defaults to ``MulticlassAccuracy``.
        val_metrics: The same for evaluation. Defaults to ``MulticlassAccuracy`` and ``CrossEntropy``.
        loss_fn: Maps logits and labels to the mean loss.
    """

    def __init__(
        self,
        module: nn.Module,
        num_classes: int | None = None,
        train_metrics: Any = None,
        val_metrics: Any = None,
        loss_fn: Callable[..., Tensor] = soft_cross_entropy,
    ) -> None:
        super().__init__()
        self.module = module
        self.num_classes = num_classes or getattr(module, "num_classes", None) or _last_width(module)
        if self.num_classes is None and (train_metrics is None or val_metrics is None):
            raise ValueError(
                "The default metrics need the number of classes: ComposerClassifier(module, num_classes=)."
            )
        self._loss_fn = loss_fn
        self._metrics = {True: train_metrics, False: val_metrics}
        self.ignore_index = _option(loss_fn, "ignore_index", self.ignore_index)
        self.needs_class_indices = isinstance(loss_fn, nn.NLLLoss) or loss_fn is nn.functional.nll_loss

    @property
    def train_metrics(self) -> Any:
        """The training metrics."""
        return self._given_or_default(is_train=True)

    @property
    def val_metrics(self) -> Any:
        """The evaluation metrics."""
        return self._given_or_default(is_train=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("train_metrics", "val_metrics"):  # nn.Module would take a metric for a layer
            self._metrics[name == "train_metrics"] = value
        else:
            super().__setattr__(name, value)

    def forward(self, batch: Any) -> Any:
        """Return the logits."""
        return self.module(_field(batch, 0))

    def loss(self, outputs: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return ``loss_fn(outputs, labels)``."""
        return self._loss_fn(outputs, _field(batch, 1), *args, **kwargs)

    def loss_denominator(self, batch: Any) -> float | Tensor | None:
        """Return the number of labels that are scored, each counted by its class's weight if the loss has them."""
        labels = _field(batch, 1)
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        scored = labels.long() != self.ignore_index
        class_weights = _option(self._loss_fn, "weight", None)
        return scored.sum() if class_weights is None else (class_weights[labels.long() * scored] * scored).sum()

    def get_metrics(self, is_train: bool) -> dict[str, Metric | MetricSpec]:
        """Return the training or evaluation metrics by name."""
        metrics = self._given_or_default(is_train)
        if hasattr(metrics, "items"):
            return dict(metrics.items())
        given = ensure_tuple(metrics)
        return dict(zip(by_class_name(getattr(item, "metric", item) for item in given), given, strict=True))

    def update_metric(self, batch: Any, outputs: Any, metric: Metric) -> None:
        """Update ``metric`` with the logits and the labels."""
        labels = _field(batch, 1)
        if type(metric).__name__.startswith("Multiclass") and labels.is_floating_point():
            labels = labels.argmax(dim=1)
        metric.update(outputs, labels)

    def _given_or_default(self, is_train: bool) -> Any:
        if self._metrics[is_train] is None:
            # Imported late: torchmetrics takes longer to import than torch does.
            from torchmetrics import MetricCollection

            from composer_core.basics.metrics import CrossEntropy, MulticlassAccuracy

            accuracy = MulticlassAccuracy(self.num_classes, self.ignore_index)
            self._metrics[is_train] = (
                accuracy if is_train else MetricCollection([CrossEntropy(self.ignore_index), accuracy])
            )
        return self._metrics[is_train]


def _field(batch: Any, position: int) -> Any:
    if isinstance(batch, Tensor) and position == 0:  # inputs alone, to predict or export
        return batch
    return batch[position] if isinstance(batch, (tuple, list)) else get_field(batch, position)


def _option(loss_fn: Any, name: str, default: Any) -> Any:
    """Return a setting of a loss module or of a ``functools.partial``."""
    return getattr(loss_fn, "keywords", {}).get(name, getattr(loss_fn, name, default))


def _last_width(module: nn.Module) -> int | None:
    widths = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    return widths[-1] if widths else None
