"""Plan a faster run for a model and its data, from the rules of the installed methods."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Plan", "RangeTest", "ask_rules", "find_learning_rate", "recommend", "recommend_recipe", "settings_of"]

# Looked up late, so that `composer --help` does not wait for torch.
_MODULES = {
    "Plan": "_plan",
    "RangeTest": "_range_test",
    "ask_rules": "_rules",
    "find_learning_rate": "_range_test",
    "recommend": "_plan",
    "recommend_recipe": "_recipes",
    "settings_of": "_rules",
}

if TYPE_CHECKING:
    from composer_recommend._plan import Plan, recommend
    from composer_recommend._range_test import RangeTest, find_learning_rate
    from composer_recommend._recipes import recommend_recipe
    from composer_recommend._rules import ask_rules, settings_of
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
