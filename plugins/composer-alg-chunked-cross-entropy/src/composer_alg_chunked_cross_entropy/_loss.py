"""The cross entropy of a linear layer's outputs, and its gradient, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Project = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # from hidden states, weight and bias to logits


def summed_loss(
    project: Project, labels: Tensor, smoothing: float, chunk_size: int, hidden: Tensor, weight: Tensor, bias: Any
) -> Tensor:
    """Return the sum of the rows' losses. No chunk's logits are kept, or computed again for the backward pass."""
    inputs = [one if one is None or torch.is_grad_enabled() else one.detach() for one in (hidden, weight, bias)]
    return _SummedLoss.apply(project, labels, smoothing, chunk_size, *inputs)  # type: ignore[no-any-return,no-untyped-call]


class _SummedLoss(torch.autograd.Function):
    """The loss is a scalar, so its gradient is known up to a factor as soon as a chunk's logits are."""

    @staticmethod
    def forward(ctx: Any, project: Project, labels: Tensor, smoothing: float, chunk_size: int, *inputs: Any) -> Tensor:
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[4:]) if is_needed]
        sums = {at: torch.zeros_like(inputs[at], dtype=_wide(inputs[at].dtype)) for at in wanted}
        total = inputs[0].new_zeros((), dtype=_wide(inputs[0].dtype))
        for rows in (slice(first, first + chunk_size) for first in range(0, len(labels), chunk_size)):
            leaves: list[Any] = [one if one is None else one.detach() for one in (inputs[0][rows], *inputs[1:])]
            with torch.enable_grad():
                differentiated = [leaves[at].requires_grad_() for at in wanted]
                logits = project(*leaves)
            log_probabilities = logits.log_softmax(dim=1, dtype=_wide(logits.dtype))
            total += _loss(log_probabilities, labels[rows], smoothing)
            if wanted:
                slope = _slope(log_probabilities, labels[rows], smoothing).to(logits.dtype)
                for at, gradient in zip(wanted, torch.autograd.grad(logits, differentiated, slope), strict=True):
                    (sums[at] if at else sums[at][rows]).add_(gradient)
        ctx.save_for_backward(*map(sums.get, range(len(inputs))))
        return total  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * 4 + tuple(None if one is None else one * factor for one in ctx.saved_tensors)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _loss(log_probabilities: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    loss = torch.nn.functional.nll_loss(log_probabilities, labels, reduction="sum")
    return (1 - smoothing) * loss - smoothing * log_probabilities.mean(dim=1).sum() if smoothing else loss


def _slope(log_probabilities: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return the probabilities less the targets, in the same memory."""
    slope = log_probabilities.exp_()
    if smoothing:
        slope -= smoothing / slope.shape[1]
    return slope.scatter_add_(1, labels[:, None], slope.new_full((len(labels), 1), smoothing - 1))
