"""Turn one table of a recipe into a checked call: find what its name stands for, and match its keys to arguments."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from composer_core import discovery
from composer_recipes._factories import import_factory
from composer_recipes._names import advice, is_factory, match, nearest
from composer_recipes._tables import KINDS, _Tables

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PLAIN_TYPES = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text in quotes"}
_MAY_BE_INFINITE = ("threshold", "norm_type")  # where it means no limit, or the maximum norm
_FROM_TORCH = {
    "optimizer": (torch.optim, torch.optim.Optimizer),
    "scheduler": (torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler),
}


@dataclass(frozen=True)
class Component:
    """A callable that a recipe names. Its errors name the recipe and the table."""

    recipe: _Tables
    section: str
    name: str
    make: Callable[..., Any]

    @property
    def heading(self) -> str:
        name = f'"{self.name}"' if is_factory(self.name) else self.name
        return f"[{self.section}.{name}]" if name else f"[{self.section}]"

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.make).parameters)

    @property
    def keywords(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.kind in _BY_KEYWORD]

    def arguments(self, table: dict[str, Any], supplied: Collection[str] = ()) -> dict[str, Any]:
        """Respell the table's keys as the callable's arguments. Those in ``supplied`` are not the recipe's to give."""
        parameters, named = self.parameters, self.keywords
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments: dict[str, Any] = {}
        for key, value in table.items():
            if match(key, supplied):
                raise self.error(f"cannot set {key!r}, which comes from another part of the recipe.")
            name = match(key, named)
            if name is None and not takes_any:
                raise self.error(f"has no key {key!r}. {advice(key, [n for n in named if n not in supplied])}")
            if (name or key) in arguments:
                raise self.error(f"sets {name!r} twice.")
            self._refuse_nonfinite(name or key, value, parameters[name].default if name else None)
            arguments[name or key] = self._typed(parameters[name], value) if name else value
        return arguments

    def require(self, given: Collection[str]) -> None:
        """Refuse a table that leaves out an argument with no default."""
        for name, parameter in self.parameters.items():
            if parameter.kind in _BY_KEYWORD and parameter.default is parameter.empty and name not in given:
                raise self.error(f"needs the key {name!r}.")

    def __call__(self, *positional: Any, **arguments: Any) -> Any:
        try:
            return self.make(*positional, **arguments)
        except (ValueError, TypeError) as error:
            raise self.error(f"was refused: {error}") from error

    def error(self, message: str) -> Exception:
        return self.recipe.error(f"{self.heading} {message}")

    def _refuse_nonfinite(self, key: str, value: Any, default: Any) -> None:
        """TOML has ``nan`` and ``inf``, and a check such as torch's ``lr < 0`` lets both through."""
        is_infinite_by_default = any(map(math.isinf, _floats(default)))
        takes_infinity = is_infinite_by_default or is_factory(self.name) or key.endswith(_MAY_BE_INFINITE)
        for number in _floats(value):
            if math.isnan(number) or (math.isinf(number) and not takes_infinity):
                raise self.error(f"needs a finite number for {key!r}, and got {number}.")

    def _typed(self, parameter: inspect.Parameter, value: Any) -> Any:
        """Refuse a plain value of the wrong type: the text "false" would be true, and "0.1" would fail much later."""
        accepted = _plain_types(parameter)
        if not accepted or type(value).__name__ in accepted or (type(value) is int and "float" in accepted):
            return value
        if type(value) is float and "int" in accepted and value.is_integer():
            return int(value)
        expected = " or ".join(description for name, description in _PLAIN_TYPES.items() if name in accepted)
        raise self.error(f"needs {expected} for {parameter.name!r}, and got {value!r:.200}.")


def find_component(recipe: _Tables, section: str, name: str) -> Component:
    """Look a name up: a ``module:function``, a plugin's name, or one of torch's optimizers and schedulers."""
    try:
        spelling, make = (name, import_factory(name, recipe)) if is_factory(name) else _registered(section, name)
    except (ImportError, ValueError) as error:
        raise recipe.error(f"[{section}.{name}]: {error}") from error
    if not callable(make):
        raise recipe.error(f"[{section}.{name}] names a {type(make).__name__}, and must name a function or a class.")
    return Component(recipe, section, spelling, make)


def _registered(section: str, name: str) -> tuple[str, Any]:
    installed = [entry.name for entry in discovery.entries(KINDS[section])]
    if spelling := match(name, installed):
        return spelling, discovery.find(KINDS[section], name)
    from_torch = _torch_classes(section)
    if spelling := match(name, from_torch):
        return spelling, from_torch[spelling]
    try:
        return name, discovery.find(KINDS[section], name)
    except discovery.PluginError as error:
        close = nearest(name, [*installed, *from_torch], cutoff=0.75)
        if close in from_torch and "Install the package" not in str(error):
            raise discovery.PluginError(f"There is no {section} {name!r}. Did you mean {close!r}?") from error
        raise


def _torch_classes(section: str) -> dict[str, type]:
    if section not in _FROM_TORCH:
        return {}
    module, base = _FROM_TORCH[section]
    classes = inspect.getmembers(module, lambda member: isinstance(member, type) and base in member.__mro__[1:])
    return dict(classes)


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _floats(inner)


def _plain_types(parameter: inspect.Parameter) -> set[str]:
    """The types that a parameter takes, if its annotation (or else its default) has only plain ones."""
    if parameter.annotation is parameter.empty:
        return {"bool"} if isinstance(parameter.default, bool) else set()
    text = (
        parameter.annotation
        if isinstance(parameter.annotation, str)
        else inspect.formatannotation(parameter.annotation)
    )
    names = set(re.findall(r"[\w.]+", text)) - {"None", "NoneType", "Optional", "Union", "torch.Tensor", "Tensor"}
    return names if names <= set(_PLAIN_TYPES) else set()
