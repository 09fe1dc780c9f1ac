"""Telling what kind of labels and loss a task has."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from composer_core.basics.loss import soft_cross_entropy

# Each of torch's loss functions, with its module.
SOFTMAX_LOSSES: dict[Any, type] = {functional.cross_entropy: nn.CrossEntropyLoss}
BINARY_LOSSES: dict[Any, type] = {
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.multilabel_soft_margin_loss: nn.MultiLabelSoftMarginLoss,
}
REGRESSION_LOSSES: dict[Any, type] = {
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.poisson_nll_loss: nn.PoissonNLLLoss,
}


def torch_loss(loss_fn: Any) -> Any:
    """Return the function of torch that a loss module, a function or a partial of one stands for, or ``None``."""
    loss_fn = getattr(loss_fn, "func", loss_fn)
    if loss_fn is soft_cross_entropy:
        return functional.cross_entropy
    known = {**SOFTMAX_LOSSES, **BINARY_LOSSES, **REGRESSION_LOSSES}
    return next((one for one, module in known.items() if loss_fn is one or type(loss_fn) is module), None)


def channels(scores: Tensor) -> int:
    """Return the number of outputs for each sample or position."""
    return scores.shape[1] if scores.ndim > 1 else 1


def one_per_output(labels: Tensor, logits: Tensor) -> bool:
    """Whether the labels have the outputs' shape, apart from axes of size one."""
    return labels.numel() == logits.numel() and labels.squeeze().shape == logits.squeeze().shape


def are_values(labels: Tensor, logits: Tensor) -> bool:
    """Whether there is a label for each output. Floats may have another resolution, for a loss that resizes."""
    if one_per_output(labels, logits):
        return True
    return labels.is_floating_point() and (channels(labels) if labels.ndim == logits.ndim else 1) == channels(logits)


def are_bits(labels: Tensor) -> Tensor:
    """Return where the labels are 0 or 1."""
    return (labels == 0) | (labels == 1)


def are_probabilities(labels: Tensor) -> Tensor:
    """Return where labels ``(N, C, ...)`` are a distribution over the classes, or all zero."""
    mass = labels.sum(dim=1).float()
    return (labels >= 0).all(dim=1) & (((mass - 1).abs() < 0.02) | (mass == 0))
