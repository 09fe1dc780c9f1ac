"""Tell a misspelt removal from a valid one of something that the recipe does not have."""

from collections.abc import Collection
from typing import Any

from composer_core.trainer import Trainer
from composer_recipes._components import Component, find_component
from composer_recipes._names import advice, match, nearest
from composer_recipes._tables import RecipeError, _Tables

_DATA_KEYS = ("train", "test", "eval_split")


def check_removal(recipe: _Tables, key: str, path: list[str]) -> None:
    """Refuse ``key``, which is ``path`` in full, unless it is known to be one that the recipe could have had."""
    section, *rest = path
    table = recipe.tables[section]
    if section == "trainer":
        component = Component(recipe, section, "", Trainer)
    else:
        name = rest.pop(0)
        component, table = _component(recipe, key, section, name), table.get(match(name, table) or "", {})
    valid = [*component.keywords, *(_DATA_KEYS if section == "data" else ())]
    if section == "data" and len(rest) > 1 and match(rest[0], ("train", "test")):
        table = table.get(match(rest.pop(0), table) or "", {})
    if rest and not match(rest[0], [*valid, *table]):
        # `scheduler.NAME=` reads as a key of the only scheduler if NAME is misspelt.
        own = [component.name] if component.name and nearest(rest[0], [component.name]) else []
        raise _refusal(recipe, key, rest[0], [*valid, *table, *own])
    _check_inner_keys(recipe, key, table, rest)


def _component(recipe: _Tables, key: str, section: str, name: str) -> Component:
    present = recipe.tables[section]
    try:
        return find_component(recipe, section, name)
    except RecipeError as error:
        if not match(name, present) and nearest(name, present):
            raise _refusal(recipe, key, name, present) from error
        raise


def _check_inner_keys(recipe: _Tables, key: str, table: Any, parts: list[str]) -> None:
    """Nothing declares the keys of an argument that is a table, so only those that it has are known."""
    for depth, part in enumerate(parts):
        known = table if isinstance(table, dict) else {}
        if (found := match(part, known)) is None:
            if depth:
                raise _refusal(recipe, key, part, known)
            return
        table = known[found]


def _refusal(recipe: _Tables, key: str, name: str, valid: Collection[str]) -> RecipeError:
    return recipe.error(f"{key} cannot be removed, because there is no {name!r}. {advice(name, dict.fromkeys(valid))}")
