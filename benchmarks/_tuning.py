"""Tuning a baseline on held-out training data, one setting at a time.

A benchmark gives each contender a table of settings, which ``--set NAME=VALUE`` changes. ``search`` starts from that
table, tries the alternatives of each setting and keeps the best. Every trial is stored, so a study can be interrupted.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Settings = Mapping[str, Any]


def add_options(parser: argparse.ArgumentParser, contenders: Sequence[str]) -> None:
    """Add ``--set``, ``--only``, ``--holdout`` and ``--tune``."""
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="NAME=JSON", help="a setting")
    parser.add_argument("--only", choices=contenders, action="append", help="run this contender; may be repeated")
    parser.add_argument("--holdout", action="store_true", help="score on a split of the training data")
    parser.add_argument("--tune", action="store_true", help="search for the baselines' settings on that split")


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, json.loads(value)


def settings(defaults: Settings, options: argparse.Namespace) -> argparse.Namespace:
    """Return a contender's settings, with the changes that the command line asks for."""
    if unknown := dict(options.set).keys() - defaults.keys():
        sys.exit(f"--set does not know {sorted(unknown)}. This contender's settings are {sorted(defaults)}.")
    return argparse.Namespace(**{**defaults, **dict(options.set)})


def chosen(options: argparse.Namespace, contenders: Sequence[str]) -> list[str]:
    """Return the contenders that ``--only`` leaves."""
    return [name for name in contenders if options.only is None or name in options.only]


def search(
    contender: str,
    start: Settings,
    moves: Sequence[Sequence[Settings]],
    error: Callable[[Settings], float],
    python: Path | None = None,
) -> Settings:
    """Return the settings with the least ``error``. Each move is a list of changes, of which at most one is kept."""
    best = start
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for changes in moves:
            candidates = [best, *(changed for change in changes if (changed := {**best, **change}) != best)]
            errors = list(pool.map(lambda each: error(trial(contender, each, python)), candidates))
            for candidate, value in zip(candidates, errors, strict=True):
                print(f"{contender}: {value:.4f} with {dict(candidate.items() - best.items()) or 'the best so far'}")
            best = candidates[errors.index(min(errors))]
    print(f"{contender}: the best is {best}", flush=True)
    return best


def trial(contender: str, tried: Settings, python: Path | None = None) -> Settings:
    """Run one trial on one thread, or return its stored result."""
    store = Path(__file__).parent / "results" / f"{Path(sys.argv[0]).stem}-trials.jsonl"
    store.parent.mkdir(exist_ok=True)
    store.touch()
    key = {"contender": contender, "settings": tried, "arguments": sys.argv[1:]}
    for record in map(json.loads, store.read_text().splitlines()):
        if record["trial"] == key:
            return record["result"]
    changes = [f"--set={name}={json.dumps(value)}" for name, value in tried.items()]
    command = [python or sys.executable, *sys.argv, "--holdout", *changes, "--contender", contender, "--seed", "0"]
    output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True)
    result = json.loads(output.splitlines()[-1])
    with store.open("a") as file:
        print(json.dumps({"trial": key, "result": result}), file=file)
    return result


def trapezoid(steps: int, warm_up: int, decay: float) -> Callable[[int], float]:
    """Return the learning rate's factor at each step: a linear rise, a plateau, and a linear fall over ``decay``."""
    return lambda step: min((step + 1) / warm_up, 1.0, (steps - step) / (decay * steps))
