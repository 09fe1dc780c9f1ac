"""Asking the installed rules how to train."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from composer_core.advice import Advice, Situation
from composer_core.hooks import call_hook

_MOST_ROUNDS = 10


def ask_rules(situation: Situation, given: Sequence[Advice] = ()) -> list[Advice]:
    """Return what is ``given``, and what the rules advise once each has seen that and the others' advice."""
    settings = settings_of(given)
    for _ in range(_MOST_ROUNDS):
        answers = call_hook("recommend", situation=situation, settings=settings)
        advice = [*given, *(one for own in answers for one in own)]
        before, settings = settings, settings_of(advice)
        if settings == before:
            return advice
    raise RuntimeError(f"The installed rules keep changing their advice on {', '.join(settings)}.")


def settings_of(advice: Sequence[Advice]) -> dict[str, Any]:
    """Return the settings of all the advice, by recipe key."""
    settings: dict[str, Any] = {}
    for one in advice:
        for key, value in one.settings.items():
            if settings.setdefault(key, value) != value:
                raise RuntimeError(f"Two installed rules disagree on {key}: {settings[key]!r} and {value!r}.")
    return settings
