"""Describe a training run in a TOML file, and run it."""

import importlib
from typing import TYPE_CHECKING, Any

from composer_recipes._reading import bundled_recipes, load_recipe, parse_setting
from composer_recipes._recipe import Recipe
from composer_recipes._tables import RecipeError

__all__ = [
    "Recipe",
    "RecipeError",
    "Summary",
    "build_trainer",
    "bundled_recipes",
    "describe_inputs",
    "load_recipe",
    "model_and_loader",
    "parse_setting",
    "resolve",
    "run",
    "scores_of",
    "training_arguments",
]

_NEED_TORCH = {
    "build_trainer": "_building",
    "describe_inputs": "_output",
    "model_and_loader": "_building",
    "resolve": "_building",
    "run": "_running",
    "scores_of": "_running",
    "Summary": "_running",
    "training_arguments": "_building",
}

if TYPE_CHECKING:
    from composer_recipes._building import build_trainer, model_and_loader, resolve, training_arguments
    from composer_recipes._output import describe_inputs
    from composer_recipes._running import Summary, run, scores_of
else:

    def __getattr__(name: str) -> Any:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
