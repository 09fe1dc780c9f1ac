"""The shape of a recipe: its sections, and where it came from. Looking a name up needs no more than this."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer_recipes._limits import excess
from composer_recipes._names import advice, fold

# Each section of components, and the kind of plugin that its names are looked up in.
KINDS = {
    "model": "models",
    "data": "datasets",
    "optimizer": "optim",
    "scheduler": "optim",
    "algorithms": "algorithms",
    "callbacks": "callbacks",
    "loggers": "loggers",
}
SECTIONS = ("trainer", *KINDS)


class RecipeError(ValueError):
    """A recipe cannot be read or built. The message names the file and the key."""


@dataclass(frozen=True)
class _Tables:
    """A recipe's tables, with every section present and spelt one way."""

    tables: dict[str, dict[str, Any]]
    source: str = field(default="recipe", compare=False)
    factory_folder: Path | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if too_much := excess(self.tables):
            raise self.error(too_much)
        tables: dict[str, dict[str, Any]] = {}
        for name, table in copy.deepcopy(self.tables).items():
            section = self._section(name)
            if section in tables:
                raise self.error(f"the section [{section}] is given twice, once as [{name}].")
            tables[section] = self._checked(section, table)
        object.__setattr__(self, "tables", {section: tables.get(section, {}) for section in SECTIONS})

    def error(self, message: str) -> RecipeError:
        """Make an error that names this recipe."""
        return RecipeError(f"{self.source}: {message}")

    def _section(self, name: str) -> str:
        spellings = {section.removesuffix("s") + ending: section for section in SECTIONS for ending in ("", "s")}
        if fold(name) not in spellings:
            raise self.error(f"{name!r} is not a section. {advice(name, SECTIONS)}")
        return spellings[fold(name)]

    def _checked(self, section: str, table: Any) -> dict[str, Any]:
        if not isinstance(table, dict):
            heading = "trainer" if section == "trainer" else f"{section}.NAME"
            raise self.error(f"{section} must be a table. Write the line [{heading}], then its keys.")
        if section == "trainer":
            return table
        seen: dict[str, str] = {}
        for name, arguments in table.items():
            if not isinstance(arguments, dict | bool):
                raise self.error(f"{name!r} is directly under [{section}]. Arguments go under [{section}.NAME].")
            if seen.setdefault(fold(name), name) != name:
                raise self.error(f"[{section}.{seen[fold(name)]}] and [{section}.{name}] are the same component.")
        return {name: {} if value is True else value for name, value in table.items() if value is not False}
