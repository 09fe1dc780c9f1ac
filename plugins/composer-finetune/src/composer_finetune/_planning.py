"""The recipe that the rules' advice makes, and the rule for what every fine-tune needs."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from composer_core.advice import Advice, Situation
from composer_core.batches import tensors_in
from composer_core.device import Device
from composer_core.reproducibility import seed_context
from composer_core.weights import eval_mode
from composer_finetune import _language_rule
from composer_recipes import Recipe
from composer_recommend import settings_of

_SECTIONS = ("trainer", "model", "data", "optimizer", "scheduler", "algorithms", "callbacks", "loggers")
_RATE, _HIGHEST_RATE, _RATE_OVER_WEIGHTS = 2e-4, 1e-3, 0.04


def recipe_of(model: dict[str, Any], data: dict[str, Any], seed: int, metric: str, advice: list[Advice]) -> Recipe:
    """Return the recipe of a run that resumes, and keeps its best model by ``metric``. Empty arguments are left out."""
    tables: dict[str, Any] = {section: {} for section in _SECTIONS}
    tables["trainer"] = {"seed": seed, "autoresume": True, "save_best_metric": metric}
    for section, named in {"model": model, "data": data}.items():
        tables[section] = {name: {key: one for key, one in table.items() if one} for name, table in named.items()}
    return Recipe(tables, "finetune").override(settings_of(advice))


def seconds_of_forward(model: nn.Module, batch: Any, device: Device) -> float:
    """Return the time of a forward pass, from the faster of two. The model is on the host before and after."""
    batch, times = device.batch_to_device(batch), []
    with torch.no_grad(), seed_context(), eval_mode(model), device.precision_context(device.fastest_precision()):
        model.to(device.torch_device)
        for _ in range(2):
            began = time.perf_counter()
            next(tensors_in(model(batch))).flatten()[0].item()  # wait for the device
            times.append(time.perf_counter() - began)
    model.cpu()
    return min(times)


def _rate(model: nn.Module) -> float:
    """BatchNorm undoes the scale of the weights before it, so there a step counts in proportion to them."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return _RATE
    sizes = [layer.weight.detach().square().mean().sqrt() for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return _RATE_OVER_WEIGHTS * float(torch.stack(sizes[len(sizes) // 2 :]).median())


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the optimizer, its schedule and the precision for a pretrained model."""
    if not situation.is_pretrained:
        return []
    if situation.task == "language":
        return _language_rule.recommend(situation, settings)
    if situation.batch_size and not all(one.requires_grad for one in situation.model.parameters()):
        return []  # what the user left to train may be new layers alone, which need a higher rate
    convolutions = sum(isinstance(layer, nn.Conv2d) for layer in situation.model.modules())
    depth = settings.get("algorithms.GradualUnfreezing", {}).get("depth", 1)
    rate = float(f"{_rate(situation.model) / (2 if depth == 1 else 1):.1g}")
    if not convolutions and 0 < depth < 1:  # the fewer blocks of a text model train, the more each has to change
        rate = min(_RATE / depth, _HIGHEST_RATE)
    batch_size = min(32, 2 ** max(int(math.log2(max(situation.samples / 20, 1))), 2))
    settings = {
        "optimizer.AdamW": {"lr": rate, "weight_decay": 0.01, "fused": True},
        "scheduler.LinearWithWarmupScheduler": {"t_warmup": "0.1dur", "hold_until": "0.3dur"},
    }
    if situation.batch_size:
        return [Advice(f"AdamW at {rate:g}, as suits pretrained weights, with warm-up and linear decay.", settings)]
    reason = f"AdamW at {rate:g} in batches of {batch_size}, with warm-up and linear decay, in the fastest precision."
    return [Advice(reason, {**settings, "data.batch_size": batch_size, "trainer.precision": "auto"})]
