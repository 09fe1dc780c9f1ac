import functools

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from composer import Trainer
from composer.algorithms import BatchMerging
from composer.models import ComposerClassifier
from composer.testing import algorithm_suite, assert_same_weights

test_conformance = algorithm_suite(functools.partial(BatchMerging, factor=2), invalid=[{"factor": 0}, {"factor": 1.5}])


def fit(batch_size, *methods):
    torch.manual_seed(0)
    model = ComposerClassifier(torch.nn.Linear(4, 3), train_metrics=[])
    data = DataLoader(TensorDataset(torch.randn(26, 4), torch.randint(3, (26,))), batch_size, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = Trainer(
        model=model, train_dataloader=data, optimizers=optimizer, algorithms=methods, max_duration="2ep", seed=1
    )
    trainer.fit()
    return trainer


@pytest.mark.parametrize("factor", [1, 3])
def test_it_trains_as_a_loader_with_larger_batches_would(factor):
    merged, large = fit(4, BatchMerging(factor)), fit(4 * factor)
    assert_same_weights(merged, large)
    assert merged.state.timestamp.batch == large.state.timestamp.batch
