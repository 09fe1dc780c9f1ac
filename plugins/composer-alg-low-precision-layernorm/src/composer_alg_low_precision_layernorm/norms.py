"""What running any normalisation layer in low precision takes. For authors of such methods."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.algorithm import Algorithm, Phase
from composer_core.event import Event
from composer_core.module_surgery import (
    HOW_TO_REGISTER,
    NoEffectWarning,
    Optimizers,
    replace_module_classes,
    taught_policies,
    warn_no_effect,
)
from composer_core.precision import Precision

__all__ = ["LowPrecisionNorm", "normalize", "replace_norms"]

_MOMENTS = (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD)


def normalize(function: Callable[..., Tensor], input: Tensor, size: Any, norm: Any) -> Tensor:
    """Return ``function(input, size, weight, bias, eps)`` with the settings of ``norm``, in autocast's type if any."""
    device = input.device.type
    has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not has_autocast or input.dtype == torch.float64:  # which autocast leaves alone
        return function(input, size, norm.weight, norm.bias, norm.eps)
    dtype = torch.get_autocast_dtype(device)
    weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (norm.weight, norm.bias))
    with torch.autocast(device, enabled=False):
        return function(input.to(dtype), size, weight, bias, norm.eps)


def replace_norms(
    model: nn.Module,
    kind: type[nn.Module],
    make_twin: Callable[[Any], nn.Module],
    precision: Precision | str | None,
    optimizers: Optimizers,
) -> None:
    """Replace each layer of exactly ``kind`` by ``make_twin(layer)``, which is given the layer's parameters."""
    method = f"LowPrecision{kind.__name__}"
    if precision is not None and Precision(precision) is Precision.FP32:
        message = f"{method} has no effect in fp32. Use precision='amp_bf16' or 'amp_fp16'."
        warnings.warn(message, NoEffectWarning, stacklevel=3)

    def policy(norm: Any, index: int) -> nn.Module | None:
        if type(norm) is not kind:  # a subclass has a forward pass of its own to keep
            return None
        twin: Any = make_twin(norm)
        twin.weight, twin.bias = norm.weight, norm.bias
        return twin

    policies = taught_policies(method)
    policies.setdefault(kind, policy)
    if not replace_module_classes(model, policies, optimizers, same_in_eval=True):
        warn_no_effect(method, f"plain {kind.__name__}", HOW_TO_REGISTER)


class LowPrecisionNorm(Algorithm):
    """A method that replaces its layers at ``apply_at``: ``INIT``, ``BEFORE_LOAD`` or ``AFTER_LOAD``."""

    phase = Phase.SURGERY

    def __init__(self, apply_at: Event | str = Event.INIT) -> None:
        self.apply_at = Event(apply_at)
        if self.apply_at not in _MOMENTS:
            raise ValueError(f"apply_at must be one of {[event.value for event in _MOMENTS]}, not {apply_at!r}.")
        self.events = (self.apply_at,)
