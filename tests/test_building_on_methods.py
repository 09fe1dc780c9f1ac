"""Methods that claim a stage can still be subclassed and wrapped through their events alone."""

import pytest
import torch
from small_run import BATCHES, fit
from torch.utils.data import DataLoader, TensorDataset

from composer import Algorithm, Event
from composer.algorithms import SAM, BatchSizeWarmup, ImportanceSampling
from composer.testing import assert_same_weights


class Wrapper(Algorithm):
    def __init__(self, inner):
        self.inner, self.recomputes_gradients = inner, inner.recomputes_gradients

    def match(self, event, state):
        return self.inner.match(event, state)

    def apply(self, event, state, logger):
        self.inner.apply(event, state, logger)


@pytest.mark.parametrize("method", [SAM, BatchSizeWarmup, ImportanceSampling])
def test_a_wrapper_that_passes_on_the_events_changes_nothing(method, monkeypatch):
    monkeypatch.setattr(method, "step_seed", lambda *_, **__: 0)  # or a wrapped one would draw other numbers
    loader = DataLoader(TensorDataset(*map(torch.cat, zip(*BATCHES, strict=True))), 8)
    runs = [fit(one, train_dataloader=loader) for one in (Wrapper(method()), method())]
    assert_same_weights(*runs)


def test_a_subclass_of_sam_chooses_its_own_updates():
    class Always(SAM):
        def match(self, event, state):
            return event is Event.AFTER_TRAIN_BATCH

    assert_same_weights(fit(Always(interval=3)), fit(SAM()))


def test_a_subclass_of_batch_size_warmup_chooses_its_own_number_of_updates():
    class Halves(BatchSizeWarmup):
        def apply(self, event, state, logger):
            state.updates_per_batch = 2

    halves = [half for inputs, labels in BATCHES for half in zip(inputs.split(4), labels.split(4), strict=True)]
    assert_same_weights(fit(Halves()), fit(train_dataloader=halves))
