"""The plan for a recipe's model and data, as another recipe."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import replace
from typing import Any

from composer_core.advice import Advice
from composer_core.data_spec import ensure_data_spec
from composer_core.reproducibility import seed_context
from composer_core.time import Time, TimeUnit, ensure_time
from composer_recipes import Recipe, model_and_loader, resolve
from composer_recommend._plan import advise
from composer_recommend._rules import settings_of


def recommend_recipe(recipe: Recipe, *, pretrained: bool | None = None) -> tuple[Recipe, list[Advice]]:
    """Return the recipe with the plan in place of its optimizer, schedule, methods, precision and duration, and why."""
    recipe = resolve(recipe)
    trainer = dict(recipe.tables["trainer"])
    with seed_context(trainer["seed"]):
        model, loader = model_and_loader(recipe)
    advice = advise(model, loader, _duration(trainer, loader), pretrained, trainer.get("device"))
    for of_the_old_schedule in ("scale_schedule_ratio", "step_schedulers_every_batch"):
        trainer.pop(of_the_old_schedule, None)
    bare = replace(
        recipe, tables=recipe.tables | {"trainer": trainer, "optimizer": {}, "scheduler": {}, "algorithms": {}}
    )
    return resolve(bare.override(settings_of(advice))), advice


def _duration(trainer: dict[str, Any], loader: Any) -> Time:
    """Return how long the recipe really trains."""
    duration, batches = ensure_time(trainer["max_duration"], TimeUnit.EPOCH), ensure_data_spec(loader).dataloader
    ratio, limit = trainer.get("scale_schedule_ratio", 1), trainer.get("train_subset_num_batches", -1)
    if duration.unit is TimeUnit.EPOCH and (ratio != 1 or limit > 0):
        lengths = [one for one in (limit, len(batches) if isinstance(batches, Sized) else 0) if one > 0]
        duration = Time(duration.value * min(lengths), TimeUnit.BATCH) if lengths else duration
    return Time(max(round(ratio * duration.value), 1), duration.unit)
