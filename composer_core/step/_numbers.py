"""Sixteen-bit numbers, in which small additions are lost."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from composer_core.basics._messages import warn

HALF = (torch.float16, torch.bfloat16)


def widened(tensor: Tensor) -> Tensor:
    """Return a sixteen-bit tensor as float32, and any other as it is."""
    return tensor.float() if tensor.dtype in HALF else tensor


def warn_of_half_weights(optimizers: Sequence[Optimizer]) -> bool:
    """Warn if weights that are trained cannot hold a small update, and return whether. Frozen ones may be any type."""
    held = (weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"])
    if coarse := [weight.dtype for weight in held if weight.requires_grad and weight.dtype in HALF]:
        warn(
            f"{len(coarse)} of the trained parameters are {coarse[0]}, so an update below about "
            f"1/{round(2 / torch.finfo(coarse[0]).eps)} of a weight is rounded away, unless the optimizer makes up for "
            "that. Keep them in float32 with model.float(), and pass precision='amp_bf16' for speed."
        )
    return bool(coarse)
