"""A run whose numbers are no longer finite says so, once."""

import math
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from composer_core.trainer import divergence


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(one.message) for one in caught if "diverged" in str(one.message)]


def poison(state):
    state.model.layers[0].weight.data[0, 0] = math.nan


def test_a_script_of_two_fits_is_warned_once(tiny):
    trainer = tiny.trainer(callbacks=tiny.At("batch_end", 3, poison))
    (message,) = warnings_of(lambda: [trainer.fit(), trainer.fit(duration="1ep")])
    assert "at batch 10 its weights are NaN" in message


def test_a_long_run_is_warned_before_its_end(tiny):
    trainer = tiny.trainer(callbacks=tiny.At("batch_end", 3, poison), max_duration="21ep")
    (message,) = warnings_of(trainer.fit)
    assert "at batch 100 " in message


@pytest.mark.parametrize("arguments", [{"precision": "amp_fp16"}, {"nonfinite_policy": "skip"}])
@pytest.mark.parametrize(("bad_batches", "count"), [(1, 0), (4, 1)])
def test_skipped_updates_count_only_if_the_run_does_not_recover(tiny, arguments, bad_batches, count):
    samples = tiny.Samples()
    samples.inputs[-4 * bad_batches :] = math.nan
    trainer = tiny.trainer(train_dataloader=DataLoader(samples, 4), **arguments)
    assert len(warnings_of(trainer.fit)) == count


def test_a_loss_that_overflows_counts_although_the_weights_are_finite(tiny):
    model = tiny.Net()
    model.loss = lambda outputs, batch: outputs.mean() + math.inf
    (message,) = warnings_of(tiny.trainer(model).fit)
    assert "loss is NaN or infinite" in message


def test_a_mask_of_minus_infinity_and_a_batch_with_nothing_to_score_are_no_divergence(tiny):
    model, samples = tiny.Net(), tiny.Samples()
    model.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    samples.labels[-4:] = -100
    assert divergence(tiny.fit(model, train_dataloader=DataLoader(samples, 4)).state) is None
