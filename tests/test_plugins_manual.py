"""docs/plugins.md lists the whole extension surface."""

import inspect
import re
from pathlib import Path

import pytest

from composer import Algorithm, testing
from composer.core import Phase
from composer_core import discovery, hookspecs

MANUAL = (Path(__file__).parent.parent / "docs/plugins.md").read_text(encoding="utf-8")
SURFACE = {
    "hooks": [name for name in vars(hookspecs.ExtensionHooks) if not name.startswith("_")],
    "events": [name.upper() for name in vars(hookspecs.EventHooks) if not name.startswith("_")],
    "stages": list(hookspecs.STAGES),
    "groups": [f"composer.{kind}" for kind in discovery.KINDS],
    "declarations": [name for name in inspect.get_annotations(Algorithm) if not name.startswith("_")],
    "phases": list(Phase.__members__),
    "suites": testing.__all__,
}


@pytest.mark.parametrize("part", SURFACE)
def test_the_manual_lists_every_one(part):
    assert set(SURFACE[part]) - set(re.findall(r"`([\w.]+)[`(]", MANUAL)) == set()
