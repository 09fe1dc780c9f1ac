"""Read what the installed methods and optimizers declare about searching them."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch

from composer_core import discovery
from composer_core.algorithm import Range
from composer_core.import_helpers import import_object
from composer_recipes import Recipe

_RATE_FACTOR = 4  # how far the rate may move, for an optimizer that declares nothing


def declared_space(recipe: Recipe, model: torch.nn.Module, batch: Any, plan: Any = None) -> dict[str, Any]:
    """Return the options of each section by name, and the plugins that had to be left out, with the reason."""
    space: dict[str, Any] = {"optimizer": {}, "algorithms": {}, "broken": {}}
    for section, kind in (("optimizer", "optim"), ("algorithms", "algorithms")):
        for name, table in recipe.tables[section].items():
            space[section][name] = _option(_own_class(kind, name), table, is_optimizer=section == "optimizer")
        for entry in discovery.entries(kind):
            try:
                if entry.name not in space[section] and _joins_in(made := entry.load(), section, model, batch):
                    space[section][entry.name] = _option(made, None, is_optimizer=section == "optimizer")
            except Exception as error:  # one plugin's fault must not end the search
                space["broken"][entry.name] = f"{type(error).__name__}: {error}"
        for name, table in (plan[section] if plan else {}).items():
            space[section].setdefault(name, _option(_own_class(kind, name), table, is_optimizer=section == "optimizer"))
    return space


def _own_class(kind: str, name: str) -> Any:
    if ":" in name:
        return import_object(name)
    is_installed = any(entry.name == name for entry in discovery.entries(kind))
    return discovery.load(kind, name) if is_installed else getattr(torch.optim, name)


def _joins_in(made: Any, section: str, model: torch.nn.Module, batch: Any) -> bool:
    if getattr(made, "search_space", None) is None:
        return False
    if section == "optimizer" and not (isinstance(made, type) and issubclass(made, torch.optim.Optimizer)):
        return False
    return not hasattr(made, "applies_to") or bool(made.applies_to(model, batch))


def _option(made: Any, table: dict[str, Any] | None, is_optimizer: bool) -> dict[str, Any]:
    """``table`` holds the arguments of a component that the recipe already has."""
    parameters = inspect.signature(made).parameters.values()
    values = {one.name: one.default for one in parameters if one.default is not one.empty} | (table or {})
    declared = dict(getattr(made, "search_space", None) or {})
    if is_optimizer and not declared and _is_number(rate := values.get("lr")) and rate > 0:
        declared = {"lr": Range(rate / _RATE_FACTOR, rate * _RATE_FACTOR, log=True)}
    if table is None:
        start = {key: _nearest(allowed, values.get(key)) for key, allowed in declared.items()}
        starts = [start | dict(suggested) for suggested in getattr(made, "search_starts", None) or [{}]]
    else:
        declared = {key: allowed for key, allowed in declared.items() if _can_hold(allowed, values.get(key))}
        starts = [{key: values.get(key) for key in declared}]
    return {
        "class": getattr(made, "__name__", ""),
        "ranges": {key: _widened(allowed, [start[key] for start in starts]) for key, allowed in declared.items()},
        "starts": starts,
        "conflicts": list(getattr(made, "conflicts", ())),
        "saves_time": bool(getattr(made, "saves_time", False)),
    }


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _can_hold(allowed: Any, value: Any) -> bool:
    if isinstance(allowed, Range):
        return _is_number(value) and (value > 0 or not allowed.log)
    return value is None or isinstance(value, str | int | float)


def _nearest(allowed: Any, default: Any) -> Any:
    """Return the default if it is allowed, and else the closest value or the middle one."""
    if not isinstance(allowed, Range):
        return default if default in allowed else allowed[0]
    if _is_number(default):
        return min(max(default, allowed.low), allowed.high)
    middle = math.sqrt(allowed.low * allowed.high) if allowed.log else (allowed.low + allowed.high) / 2
    return round(middle) if isinstance(allowed.low + allowed.high, int) else middle


def _widened(allowed: Any, values: list[Any]) -> Mapping[str, Any]:
    if isinstance(allowed, Range):
        return {"low": min(allowed.low, *values), "high": max(allowed.high, *values), "log": allowed.log}
    return {"choices": [*allowed, *(value for value in values if value not in allowed)]}
