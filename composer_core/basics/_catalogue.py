"""Advice for a name that was not found: the first-party package that has it, or the nearest spelling."""

import difflib
import functools
import json
from collections.abc import Collection
from pathlib import Path


def fold(name: str) -> str:
    """Drop what does not tell two names apart: case, underscores and hyphens."""
    return name.lower().replace("_", "").replace("-", "")


@functools.cache
def first_party() -> dict[str, dict[str, str]]:
    """Map kind, then name, to the distribution that exports it. ``tools/sync.py`` writes the file."""
    return json.loads(Path(__file__).with_name("catalogue.json").read_text(encoding="utf-8"))


def nearest(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate that ``name`` most likely misspells, if any is close."""
    close = difflib.get_close_matches(fold(name), [fold(candidate) for candidate in candidates], n=1, cutoff=0.75)
    spellings = [candidate for candidate in candidates if fold(candidate) in close]  # `Trainer` and `trainer`
    return max(spellings, key=lambda spelling: difflib.SequenceMatcher(None, name, spelling).ratio(), default=None)


def install_advice(distribution: str) -> str:
    """Say how to get a first-party package. None is on an index, so the advice starts from the checkout."""
    extra = distribution.removeprefix("composer-")
    return f'Install the package {distribution}: in Composer\'s checkout, run `pip install ".[{extra}]"`.'


def hint(kind: str, name: str, installed: Collection[str]) -> str | None:
    """Say what to do about a missing name, or return None if it resembles nothing known."""
    known = first_party().get(kind, {})
    match = nearest(name, [*known, *installed])
    if match is None:
        return None
    advice = [] if match == name else [f"Did you mean {match!r}?"]
    if match not in installed:
        advice.append(install_advice(known[match]))
    return " ".join(advice)
