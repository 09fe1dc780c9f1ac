"""Running one check of a conformance suite, for the tests that hand it a broken plugin."""

from typing import Any, NamedTuple

import pytest


def checks_of(suite):
    return {check.__name__: check for check in suite.pytestmark[0].args[1]}


def run(name, suite, folder):
    suite(checks_of(suite)[name], folder)


class Broken(NamedTuple):
    """A suite of a broken plugin, the check that must catch it, and words of that failure."""

    name: str
    suite: Any
    check: str
    words: str

    def __str__(self):
        return self.name

    def assert_caught(self, folder):
        assert self.check in checks_of(self.suite)
        with pytest.raises((Exception, pytest.fail.Exception), match=self.words):
            run(self.check, self.suite, folder)


def unchallenged(cases):
    """Return the checks of the cases' suite that none of them fails."""
    return set(checks_of(cases[0].suite)) - {case.check for case in cases}
