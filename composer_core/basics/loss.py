"""Loss functions."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def soft_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return the cross entropy of logits ``(N, C, ...)`` with class indices or with class probabilities.

    ``ignore_index`` applies to indices. Among probabilities, a position is ignored by being all zero.
    """
    if target.is_floating_point():
        return functional.cross_entropy(input, target, weight, reduction=reduction)
    return functional.cross_entropy(input, target.long(), weight, ignore_index=ignore_index, reduction=reduction)
