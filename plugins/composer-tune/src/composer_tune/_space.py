"""The recipes that a search may try. A *point* is one of them: ``{"length", "optimizer", "algorithms"}``.

``length`` scales the schedule, and the other two map a component's name to its searched settings. A point may
also have a ``batch`` size, and be ``planned``: it then has the schedule and the precision of the recommended plan.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from composer_recipes import Recipe

Point = dict[str, Any]
SECTIONS = ("optimizer", "algorithms")
_BATCH_FACTOR = 4  # how far the batch size may move


class Space:
    """What the plugins declared, around one starting recipe."""

    def __init__(self, start: Recipe, declared: dict[str, Any]) -> None:
        self._start, self.options = start, declared
        own = {section: {name: self.first(section, name) for name in start.tables[section]} for section in SECTIONS}
        self.origin: Point = {"length": 1.0, **own}

    def first(self, section: str, name: str) -> dict[str, Any]:
        """Return the settings that a component begins with."""
        return self.options[section][name]["starts"][0]

    def planned(self) -> Iterator[Point]:
        """Yield the recommended plan, and then each of its ingredients alone in the starting recipe."""
        if plan := self.options.get("plan"):
            own = {section: plan[section] for section in SECTIONS}
            yield {"length": round(plan["length"], 2), **own, "planned": True}
            ((optimizer, _),) = own["optimizer"].items()
            length = round(plan["lengths"].get(optimizer, 1), 2)
            yield self.origin | {"length": length, "optimizer": own["optimizer"], "planned": True}
            for name, settings in own["algorithms"].items():
                if name not in self.origin["algorithms"]:
                    yield self.adding(self.origin, name, settings) | {"length": round(plan["lengths"].get(name, 1), 2)}

    def other_rates(self, point: Point) -> Iterator[Point]:
        """Yield the point with half and twice its learning rate."""
        for name, settings in point["optimizer"].items():
            for factor in (0.5, 2) if settings.get("lr") else ():
                yield point | {"optimizer": {name: settings | {"lr": float(f"{settings['lr'] * factor:.3g}")}}}

    def other_batch_sizes(self, point: Point) -> Iterator[Point]:
        """Yield the point with twice and half its batch size, if the data's builder takes one."""
        if own := self.options.get("batch_size"):
            for size in (2 * point.get("batch", own), point.get("batch", own) // 2):
                if size != own and max(own / _BATCH_FACTOR, 2) <= size <= own * _BATCH_FACTOR:
                    yield point | {"batch": size}

    def optimizers(self) -> Iterator[dict[str, Any]]:
        """Yield each optimizer at each of its starting settings, those with suggestions of their own first."""
        for name, option in sorted(self.options["optimizer"].items(), key=lambda item: -len(item[1]["starts"])):
            yield from ({name: start} for start in option["starts"])

    def with_time_savers(self, point: Point) -> Point:
        """Add the methods that expect to save time, except those that would push another out."""
        for name, option in self.options["algorithms"].items():
            held = point["algorithms"]
            if option["saves_time"] and name not in held and not any(self._clash(name, other) for other in held):
                point = self.adding(point, name)
        return point

    def adding(self, point: Point, method: str, settings: dict[str, Any] | None = None) -> Point:
        """Add a method, and drop those that it cannot be combined with."""
        kept = {name: own for name, own in point["algorithms"].items() if not self._clash(method, name)}
        return point | {
            "algorithms": kept | {method: self.first("algorithms", method) if settings is None else settings}
        }

    def recipe(self, point: Point) -> Recipe:
        tables = self._start.tables | {
            section: {name: self._table(section, name, settings) for name, settings in point[section].items()}
            for section in SECTIONS
        }
        length = point["length"]
        if point.get("planned"):
            plan = self.options["plan"]
            tables |= {"trainer": tables["trainer"] | plan["trainer"], "scheduler": plan["scheduler"]}
            for section in SECTIONS:  # as recommended, with no argument left over from the start's own table
                tables[section] |= {
                    name: plan[section][name] | own for name, own in point[section].items() if name in plan[section]
                }
        if size := point.get("batch"):
            ((name, table),) = tables["data"].items()
            tables["data"] = {name: table | {"train": table.get("train", {}) | {"batch_size": size}}}
            if str(tables["trainer"]["max_duration"]).strip().endswith("ba"):  # see as many samples as before
                length *= self.options["batch_size"] / size
        if length != 1:
            ratio = round(length * tables["trainer"].get("scale_schedule_ratio", 1), 6)
            tables["trainer"] = tables["trainer"] | {"scale_schedule_ratio": ratio}
        return replace(self._start, tables=tables)

    def _table(self, section: str, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The recipe's own components keep their tables, apart from what the search has changed."""
        own = self.origin[section].get(name, {})
        changed = {key: value for key, value in settings.items() if key not in own or own[key] != value}
        table = self._start.tables[section].get(name, {}) | changed
        return {key: value for key, value in table.items() if value is not None}

    def _clash(self, one: str, other: str) -> bool:
        first, second = self.options["algorithms"][one], self.options["algorithms"][other]
        return first["class"] in second["conflicts"] or second["class"] in first["conflicts"]


def in_words(point: Point) -> str:
    parts = [f"{name} lr {own['lr']:g}" if "lr" in own else name for name, own in point["optimizer"].items()]
    parts += [f"batch size {point['batch']}"] if "batch" in point else []
    return ", ".join([*parts, f"length {point['length']:g}", *point["algorithms"]])
