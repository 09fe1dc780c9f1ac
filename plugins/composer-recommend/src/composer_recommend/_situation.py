"""What the rules are told of a user's model and data."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_core import dist
from composer_core.advice import Situation
from composer_core.batches import map_tensors, tensors_in
from composer_core.data_spec import DataSpec
from composer_core.device import Device
from composer_core.time import Time, TimeUnit
from composer_recommend._data import can_choose_samples, samples_in, some_batches

_LAYERS_LOOKED_AT, _LARGEST_SIDE, _SMALLEST_SIDE = 5, 256, 16
_TRAINED_OVER_RANDOM = 1.25


def examine(model: nn.Module, spec: DataSpec, duration: Time, device: Device, pretrained: bool | None) -> Situation:
    """Return the situation of a run whose loader and duration the user chose."""
    batch = map_tensors(lambda tensor: tensor.to(next(model.parameters()).device), next(some_batches(spec)))
    batch_size, tokens = spec.count(batch)
    samples, ranks = samples_in(spec, batch_size), dist.get_world_size()
    per_update = {
        TimeUnit.BATCH: 1,
        TimeUnit.SAMPLE: batch_size * ranks,
        TimeUnit.TOKEN: tokens * ranks,
        TimeUnit.EPOCH: samples and batch_size * ranks / samples,
    }.get(duration.unit)

    def time_forward() -> float:
        began = time.perf_counter()
        next(tensors_in(situation.outputs_of(batch))).cpu()  # wait for the device
        return (time.perf_counter() - began) * samples / batch_size

    situation = Situation(
        model=model,
        batch=batch,
        samples=samples,
        task=task_of(batch),
        is_pretrained=looks_trained(model) if pretrained is None else pretrained,
        is_embedding_model=False,
        device=device.torch_device.type,
        precision=device.fastest_precision().value,
        budget=None,
        time_forward=time_forward,
        updates=math.ceil(round(duration.value / per_update, 6)) if per_update else None,
        batch_size=batch_size * ranks,
        can_choose_samples=can_choose_samples(spec),
    )
    return situation


def task_of(batch: Any) -> str:
    """Return the kind of task that a batch's labels suggest."""
    is_named = isinstance(batch, Mapping) and "labels" in batch
    inputs, labels, *_ = (*tensors_in(batch), None, None)
    labels = batch["labels"] if is_named else labels
    if not (isinstance(inputs, Tensor) and isinstance(labels, Tensor)) or inputs.ndim < 2:
        return "other"
    if labels.is_floating_point():
        if labels.ndim > 2:
            return "other"
        is_yes_or_no = bool(((labels == 0) | (labels == 1)).all())
        return "regression" if not is_yes_or_no else "binary" if labels.numel() == len(labels) else "multilabel"
    if labels.ndim == 2 and not inputs.is_floating_point():
        return "language"
    return "multiclass" if labels.ndim == 1 else "segmentation" if labels.ndim > 2 else "other"


@torch.no_grad()
def looks_trained(model: nn.Module, *, frozen_too: bool = True) -> bool:
    """Whether the weights have structure. A random matrix's largest singular value is known (Bai and Yin, 1988)."""
    counted = {one for one in model.parameters() if not one.is_meta and (frozen_too or one.requires_grad)}
    if any(one in counted and one.min() < one.max() for one in _constant_at_first(model)):
        return True
    weights = [one.flatten(1) for one in model.parameters() if one in counted and one.ndim > 1 and not one.is_complex()]
    weights = [one for one in weights if min(one.shape) >= _SMALLEST_SIDE]
    ratios = []
    for weight in sorted(weights, key=torch.numel)[len(weights) // 2 :: max(len(weights) // 2 // _LAYERS_LOOKED_AT, 1)]:
        part = weight[:_LARGEST_SIDE, :_LARGEST_SIDE].float().cpu()
        part = part - part.mean()
        if spread := float(part.std()):
            ratios.append(_largest_singular_value(part) / (spread * sum(map(math.sqrt, part.shape))))
    return bool(ratios) and statistics.median(ratios) > _TRAINED_OVER_RANDOM


def _constant_at_first(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters of the norms, except BatchNorm's gains, which a GAN draws at random."""
    for layer in model.modules():
        if "Norm" in (kind := type(layer).__name__):
            own = layer.named_parameters(recurse=False)
            yield from (one for name, one in own if one.ndim == 1 and (name == "bias" or "BatchNorm" not in kind))


def _largest_singular_value(matrix: Tensor) -> float:
    return float(torch.svd_lowrank(matrix, q=4, niter=4)[1][0])
