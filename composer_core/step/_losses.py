"""A microbatch's loss against the targets that methods left, and its share of the update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from composer_core import dist
from composer_core.batches import Key, replace_field, tensors_in
from composer_core.data_spec import DataSpec
from composer_core.state import State
from composer_core.targets import Targets, logits_of

Weight = float | Tensor


class Microbatch(NamedTuple):
    """Some rows of a batch, with the same rows of its targets."""

    batch: Any
    targets: Targets | None
    is_filler: bool = False


def named_losses(loss: Any) -> dict[str, Tensor]:
    """Return what ``loss()`` returned as scalars by name, with their ``total``."""
    if isinstance(loss, Tensor):
        return {"total": loss.mean() if loss.ndim else loss}
    if not isinstance(loss, (Mapping, Sequence)) or not loss:
        raise TypeError(f"loss() must return a tensor, or a sequence or dict of tensors, not {loss!r}.")
    parts = loss.items() if isinstance(loss, Mapping) else ((f"loss{i}", part) for i, part in enumerate(loss))
    named = {name: named_losses(torch.as_tensor(part))["total"] for name, part in parts}
    return named if "total" in named else {**named, "total": sum(named.values())}  # type: ignore[dict-item]


def shaped_like(loss: Any, named: Mapping[str, Tensor]) -> Any:
    """Undo :func:`named_losses`: return ``named`` in the form that ``loss`` has."""
    if isinstance(loss, Tensor):
        return named["total"]
    if isinstance(loss, Mapping) and loss.keys() <= named.keys():
        return {name: named[name] for name in loss}
    if not isinstance(loss, Sequence) or f"loss{len(loss) - 1}" not in named:  # a callback has replaced it
        return named["total"]
    parts = [named[f"loss{i}"] for i in range(len(loss))]
    return tuple(parts) if isinstance(loss, tuple) else parts


def loss_against_targets(state: State, targets: Targets, spec: DataSpec) -> Any:
    """Call the model's loss with plain tensors in place of the labels: once, or once per label set."""
    model = state.model
    if not (targets.interpolate_loss or model.needs_class_indices):
        return _loss(state, targets.key, targets.soft(logits_of(state.outputs)))
    is_soft = bool(targets.smoothing) or targets.sample_weights is not None
    if is_soft and model.needs_class_indices:
        raise ValueError(f"{type(model).__name__}'s loss needs class indices, which cannot be smoothed or weighted.")
    sets = targets.separate()
    weights = [share * _weight(state, state.batch, one, spec) for share, one in sets]
    combined: dict[str, Any] = {}
    for (_, one), share in zip(sets, _shares(weights, sum(weights)), strict=True):
        labels = one.soft(logits_of(state.outputs)) if is_soft else one.labels[0]
        loss = _loss(state, one.key, labels)
        for name, part in named_losses(loss).items():
            combined[name] = combined.get(name, 0) + weighted(part, share)
    return shaped_like(loss, combined)


class _SoftTargetsIgnoreNothing(TorchFunctionMode):
    """Soft targets are already zero where ignored, and torch refuses them beside an ``ignore_index`` such as 255."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.cross_entropy and args[1].is_floating_point():
            kwargs = {**kwargs, "ignore_index": -100}
        return func(*args, **(kwargs or {}))


def _loss(state: State, key: Key, labels: Tensor) -> Any:
    batch = replace_field(state.batch, key, labels)
    with _SoftTargetsIgnoreNothing():
        return state.model.loss(state.outputs, batch)


def _weight(state: State, batch: Any, targets: Targets | None, spec: DataSpec) -> Weight:
    """Return how many terms the loss of ``batch`` averages over."""
    if targets is not None and len(targets.labels) > 1:
        return sum(share * _weight(state, batch, one, spec) for share, one in targets.separate())
    labelled = batch if targets is None else replace_field(batch, targets.key, targets.labels[0])
    weight = state.model.loss_denominator(labelled)
    if weight is None and targets is not None and not targets.labels[0].is_floating_point():
        weight = targets.valid(targets.labels[0], getattr(state.model, "num_classes", None)).sum()
    if not isinstance(weight, Tensor):
        return spec.get_num_samples_in_batch(batch) if weight is None else weight
    return weight.item() if weight.is_cpu else weight.detach()  # reading is free on the host only


def _shares(weights: Sequence[Weight], total: Weight) -> list[Weight]:
    divisor = torch.where(total > 0, total, 1) if isinstance(total, Tensor) else total or 1
    return [weight / divisor for weight in weights]


def shares_of_update(state: State, microbatches: Sequence[Microbatch], spec: DataSpec) -> list[Weight]:
    """Return each microbatch's share of the loss of the whole update, over all ranks."""
    weights = [0 if one.is_filler else _weight(state, one.batch, one.targets, spec) for one in microbatches]
    total: Weight = sum(weights)
    if dist.get_world_size() > 1:
        place = state.device.torch_device
        total = torch.as_tensor(total, dtype=torch.float64, device=place).clone()
        dist.all_reduce(total)
        total = total.item() if total.is_cpu else total
    return _shares(weights, total)


def weighted(loss: Tensor, share: Weight) -> Tensor:
    """Return ``loss * share``, and zero for a share of zero, whose mean over nothing is NaN."""
    if isinstance(share, Tensor):
        return torch.where(share > 0, loss, 0) * share.to(torch.promote_types(loss.dtype, torch.float32))
    return loss * share if share else loss.nan_to_num(0, 0, 0) * 0


def shield_from_empty_loss(outputs: Any, share: Weight) -> None:
    """Keep the NaN gradient of a mean over nothing out of the model."""
    if isinstance(share, Tensor) or share == 0:
        for output in tensors_in(outputs):
            if output.grad_fn is not None:
                counts = torch.as_tensor(share > 0, device=output.device)
                output.register_hook(lambda grad, counts=counts: grad if grad is None else torch.where(counts, grad, 0))
