import functools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from composer import Callback, Trainer
from composer.algorithms import ImportanceSampling
from composer.functional import inclusion_probabilities
from composer.models import ComposerClassifier
from composer.testing import algorithm_suite

test_conformance = algorithm_suite(
    functools.partial(ImportanceSampling, keep=0.6), invalid=[{"keep": 0}, {"floor": 0.9}, {"correction": 2}]
)

# The model answers class 0 with confidence, so the four samples of class 1 are wrong and the others are right.
LABELS = (torch.arange(40) < 4).long()
LOGITS = torch.tensor([6.0, 0.0]).expand(40, 2)


class Record(Callback):
    def __init__(self):
        self.steps = []

    def batch_end(self, state, logger):
        self.steps.append((list(state.sample_indices), state.loss.item()))


def fit(loader, outputs=2, **settings):
    layer, record = nn.Linear(2, outputs, bias=False), Record()
    nn.init.eye_(layer.weight)
    Trainer(
        model=ComposerClassifier(layer, train_metrics=[]),
        train_dataloader=loader,
        optimizers=torch.optim.SGD(layer.parameters(), lr=0),
        algorithms=ImportanceSampling(**settings),
        callbacks=record,
        max_duration="5ep",
        progress_bar=False,
        seed=0,
    ).fit()
    return record.steps


def test_probabilities_follow_the_errors_between_the_floor_and_one():
    probabilities = inclusion_probabilities(torch.tensor([0.0, 1.0, 2.0, 100.0]), keep=0.5, floor=0.1)
    torch.testing.assert_close(probabilities, torch.tensor([0.1, 0.3, 0.6, 1.0]))


def test_wrong_samples_come_in_every_round_and_the_rest_in_turn():
    steps = fit(DataLoader(TensorDataset(LOGITS, LABELS), 10, shuffle=True))
    assert len(steps) == 20 and sorted(index for indices, _ in steps[:4] for index in indices) == list(range(40))
    visits = Counter(index for indices, _ in steps[4:] for index in indices)
    assert [visits[index] for index in range(4)] == [16] * 4
    assert {visits[index] for index in range(4, 40)} == {2, 3}  # 16 rounds of 6 places for 36 samples


@pytest.mark.parametrize(("max_error", "visits_of_a_wrong_one"), [(0.1, 4), (0.2, 16)])
def test_above_the_max_error_all_samples_come_equally_often(max_error, visits_of_a_wrong_one):
    steps = fit(DataLoader(TensorDataset(LOGITS, LABELS), 10, shuffle=True), max_error=max_error)  # the mean is 0.14
    assert sum(indices.count(0) for indices, _ in steps[4:]) == visits_of_a_wrong_one


def test_full_correction_gives_the_whole_datasets_loss():
    steps = fit(DataLoader(TensorDataset(LOGITS, LABELS), 10, shuffle=True), correction=1)
    assert [loss for _, loss in steps[4:]] == pytest.approx(
        [functional.cross_entropy(LOGITS, LABELS).item()] * 16, 1e-4
    )


def test_a_loader_without_indices_is_refused():
    with pytest.raises(ValueError, match="map-style"):
        fit([(LOGITS, LABELS)])


def test_a_model_of_one_output_is_refused():
    with pytest.raises(ValueError, match="two or more classes"):
        fit(DataLoader(TensorDataset(LOGITS, LABELS[:, None]), 10), outputs=1)
