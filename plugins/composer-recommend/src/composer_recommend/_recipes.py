"""The plan for a recipe's model and data, as another recipe."""

from __future__ import annotations

from dataclasses import replace

from composer_core.advice import Advice
from composer_core.reproducibility import seed_context
from composer_recipes import Recipe, model_and_loader, resolve
from composer_recommend._plan import advise
from composer_recommend._rules import settings_of


def recommend_recipe(recipe: Recipe, *, pretrained: bool | None = None) -> tuple[Recipe, list[Advice]]:
    """Return the recipe with the plan in place of its optimizer, schedule, methods, precision and duration, and why."""
    recipe = resolve(recipe)
    trainer = dict(recipe.tables["trainer"])
    with seed_context(trainer["seed"]):
        model, loader = model_and_loader(recipe)
    advice = advise(model, loader, trainer["max_duration"], pretrained, trainer.get("device"))
    trainer.pop("step_schedulers_every_batch", None)  # it was meant for the recipe's own schedule
    bare = replace(
        recipe, tables=recipe.tables | {"trainer": trainer, "optimizer": {}, "scheduler": {}, "algorithms": {}}
    )
    return resolve(bare.override(settings_of(advice))), advice
