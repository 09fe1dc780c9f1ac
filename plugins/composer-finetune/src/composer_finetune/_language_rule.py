"""The optimizer, its schedule and the duration for a pretrained language model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from composer_core.advice import Advice, Situation

ADAPTERS = "model.create_language_model.peft_config"
_RATE_OF_ADAPTERS, _RATE_OF_WEIGHTS = 1e-3, 5e-5
_BATCH, _BATCH_ON_A_CPU = 8, 4  # there a larger one is hardly faster by the token, and a short run needs updates
_FEWEST_SAMPLES, _MOST_EPOCHS = 1000, 3
_STEP_OVER_FORWARD = 2.5


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise one epoch, or a few on little data, or as long as the budget lasts if that is less."""
    has_adapters = ADAPTERS in settings or any(hasattr(part, "peft_config") for part in situation.model.modules())
    rate = _RATE_OF_ADAPTERS if has_adapters else _RATE_OF_WEIGHTS
    optimizing: dict[str, Any] = {
        "optimizer.AdamW": {"lr": rate, "weight_decay": 0.0, "fused": True},
        "scheduler.LinearWithWarmupScheduler": {"t_warmup": "0.02dur"},
        "algorithms.GradientClipping": {"clipping_type": "norm", "clipping_threshold": 1.0},
    }
    if situation.batch_size:
        return [Advice(f"AdamW at {rate:g}, with warm-up, linear decay and clipping.", optimizing)]
    batch_size = _BATCH_ON_A_CPU if situation.device == "cpu" else _BATCH
    batch_size //= 2 if situation.samples < _FEWEST_SAMPLES or situation.budget is not None else 1
    epochs = min(max(round(_FEWEST_SAMPLES / situation.samples), 1), _MOST_EPOCHS)
    duration, words = f"{epochs}ep", f"{epochs} epoch{'s' * (epochs > 1)}"
    if situation.budget is not None and situation.budget < epochs * _STEP_OVER_FORWARD * situation.time_forward():
        duration, words = f"{max(round(situation.budget), 1)}sec", "as long as the budget lasts"
    optimizing |= {"data.batch_size": batch_size, "trainer.precision": "auto"}
    timing = {"trainer.max_duration": duration, "trainer.eval_interval": "0.25dur", "trainer.save_interval": "0.05dur"}
    return [
        Advice(f"AdamW at {rate:g} in batches of {batch_size}, with warm-up, linear decay and clipping.", optimizing),
        Advice(f"Train for {words}. Validate after each quarter of that, and save after each twentieth.", timing),
    ]
