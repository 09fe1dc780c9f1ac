"""The well-set plain run, which fills in what no rule has advised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from composer_core.advice import Advice, Situation
from composer_core.data_spec import DataSpec
from composer_core.device import Device
from composer_recommend._range_test import FEWEST_STEPS, find_learning_rate
from composer_recommend._situation import looks_trained

_SHARE_FOR_RANGE_TEST, _MOST_STEPS = 0.03, 100
# The least, usual and highest rate. A short test overrates what a long run can bear.
_RATES, _RATES_IF_PRETRAINED = (3e-4, 2e-3, 6e-3), (1e-5, 1e-4, 3e-4)
_WORK_PER_LAYER_FOR_HALF_PRECISION = 8e6


def fill_in(
    situation: Situation, settings: Mapping[str, Any], spec: DataSpec, device: Device, has_known_end: bool
) -> Iterator[Advice]:
    """Advise an optimizer, a schedule and a precision, unless ``settings`` have them."""
    sections = {key.partition(".")[0] for key in settings}
    if "optimizer" not in sections:
        yield _optimizer(situation, spec, device)
    if "scheduler" not in sections and has_known_end:
        schedule = {"scheduler.LinearWithWarmupScheduler": {"t_warmup": "0.05dur", "hold_until": "0.3dur"}}
        yield Advice("Warm the rate up, hold it, and let it fall in a straight line to zero.", schedule)
    elif "scheduler" not in sections:
        reason = "Warm the rate up and hold it, as the run's end is unknown. A duration in batches would let it decay."
        yield Advice(reason, {"scheduler.ConstantWithWarmupScheduler": {"t_warmup": "20ba"}})
    if "trainer.precision" not in settings:
        work = [call.multiply_adds for call in situation.calls if call.multiply_adds]
        if work and sum(work) / len(work) < _WORK_PER_LAYER_FOR_HALF_PRECISION:
            reason = (
                "Compute in fp32: the layers are so small that converting to 16 bits would cost more than it saves."
            )
            yield Advice(reason, {"trainer.precision": "fp32"})
        else:
            yield Advice("Compute in the fastest precision of the hardware.", {"trainer.precision": "auto"})


def _optimizer(situation: Situation, spec: DataSpec, device: Device) -> Advice:
    if any(getattr(layer, "sparse", False) is True for layer in situation.model.modules()):
        return Advice(
            "Adagrad at a usual rate, since AdamW takes no sparse gradients.", {"optimizer.Adagrad": {"lr": 0.02}}
        )
    rate, source = _rate(situation, spec, device)
    fused = all(parameter.is_floating_point() for parameter in situation.model.parameters())
    reason = f"Plain AdamW, as no optimizer is known to be faster here. Its rate of {rate:g} is {source}."
    return Advice(reason, {"optimizer.AdamW": {"lr": rate, "betas": [0.9, 0.99], "weight_decay": 0.01, "fused": fused}})


def _rate(situation: Situation, spec: DataSpec, device: Device) -> tuple[float, str]:
    is_partly_frozen = not all(parameter.requires_grad for parameter in situation.model.parameters())
    trains_new_layers = is_partly_frozen and not looks_trained(situation.model, frozen_too=False)
    least, usual, highest = _RATES_IF_PRETRAINED if situation.is_pretrained and not trains_new_layers else _RATES
    steps = min(int(_SHARE_FOR_RANGE_TEST * (situation.updates or 0)), _MOST_STEPS)
    if steps < FEWEST_STEPS:
        return usual, "a usual one, since a range test would take too much of this run"
    model: Any = situation.model
    test = find_learning_rate(model, spec, lowest=least / 3, highest=20 * highest, steps=steps, device=device)
    return min(max(test.suggestion, least), highest), f"from a range test of {steps} steps"
