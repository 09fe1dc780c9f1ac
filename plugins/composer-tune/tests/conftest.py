import sys
import time
from types import SimpleNamespace

import pytest

from composer_core import discovery
from composer_recipes import Recipe
from composer_tune import _jobs, _observer

_PARTS = """
import os, signal, time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from composer_core.algorithm import Algorithm, Range
from composer_core.classifier import ComposerClassifier
from composer_core.event import Event

clock = [0.0]
seeds = []
loaded = []


class Timed(torch.nn.Linear):
    cost = 1.0

    def forward(self, inputs):
        clock[0] += self.cost if self.training else 1000
        return super().forward(inputs)


def model(cost=1.0):
    layer = Timed(2, 2)
    layer.cost = cost
    return ComposerClassifier(layer, num_classes=2)


def blobs(split, stream=False, batch_size=16):
    loaded.append(split)
    labels = torch.arange(40) % 2
    noise = torch.randn(40, 2, generator=torch.Generator().manual_seed(len(split)))
    points = TensorDataset(0.1 * noise + 4 * labels[:, None] - 2, labels)
    loader = DataLoader(points, batch_size, shuffle=split == "train")
    return list(loader) if stream else loader


class Shortcut(Algorithm):
    events = (Event.INIT,)
    saves_time = True
    search_space = {"share": Range(0.2, 0.5)}

    def __init__(self, share=0.25):
        self.share = share

    def apply(self, event, state, logger):
        state.model.module.cost *= self.share


class Idle(Algorithm):
    events = (Event.INIT,)

    def apply(self, event, state, logger):
        seeds.append(state.seed)


class Unsuited(Idle):
    search_space = {}

    @classmethod
    def applies_to(cls, model, batch):
        return batch[0].ndim == 4


class Rival(Idle):
    search_space = {}
    conflicts = {"Shortcut": "Both take the same path."}


class Faulty(Idle):
    search_space = {}

    def apply(self, event, state, logger):
        raise RuntimeError("<b>no good</b>")


class Trouble(Algorithm):
    events = (Event.BATCH_END,)

    def __init__(self, kind, seed, marker=""):
        self.kind, self.seed, self.marker = kind, seed, Path(marker)

    def apply(self, event, state, logger):
        if state.seed != self.seed:
            return
        if self.kind == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "interrupt" and not self.marker.exists():
            self.marker.touch()
            raise KeyboardInterrupt
        if self.kind == "wait" and not self.marker.exists():
            self.marker.touch()
            time.sleep(600)
"""


@pytest.fixture
def parts(install_plugin, monkeypatch, tmp_path):
    """A third party's plugin, the only one that a search sees, on a clock that counts its model's steps."""
    methods = ("Shortcut", "Idle", "Unsuited", "Rival", "Faulty", "Trouble")
    install_plugin("acme-parts", _PARTS, algorithms={name: name for name in methods})
    discovery.load("algorithms", "Idle")
    module, entries = sys.modules["acme_parts"], discovery.entries

    def fewer_entries(kind=None):
        is_searched = kind in ("algorithms", "optim")
        own = [one for one in entries(kind) if one.distribution == "acme-parts" or one.name.endswith("Scheduler")]
        return own if is_searched else entries(kind)

    monkeypatch.setattr(discovery, "entries", fewer_entries)
    monkeypatch.setattr(
        _observer, "time", SimpleNamespace(perf_counter=lambda: module.clock[0], monotonic=time.monotonic)
    )
    monkeypatch.setattr(_jobs, "gc", SimpleNamespace(collect=lambda: 0))  # slow after many tests, and only for timing
    monkeypatch.chdir(tmp_path)
    return module


@pytest.fixture
def recipe(parts):
    """Four epochs of three steps, which separate two far-apart blobs perfectly."""
    tables = {
        "trainer": {"max_duration": "4ep"},
        "model": {"acme_parts:model": {}},
        "data": {"acme_parts:blobs": {}},
        "optimizer": {"SGD": {"lr": 0.5}},
    }
    return Recipe(tables, "tiny.toml")
