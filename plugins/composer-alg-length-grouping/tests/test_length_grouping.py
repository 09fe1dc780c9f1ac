import functools
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from composer import Callback, ComposerModel
from composer.algorithms import LengthGrouping
from composer.functional import group_by_length
from composer.testing import Task, algorithm_suite
from composer.utils.module_surgery import NoEffectWarning


class Bag(ComposerModel):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 8), nn.Linear(8, 3)

    def forward(self, batch):
        return self.head((self.embedding(batch["input_ids"]) * batch["attention_mask"][..., None]).sum(dim=1))

    def loss(self, outputs, batch):
        return nn.functional.cross_entropy(outputs, batch["labels"])


def texts():
    return [torch.full((length,), length) for length in (torch.randperm(24) + 1).tolist()]


def collate(rows, width=0):
    ids = pad_sequence([*rows, torch.zeros(width).long()], batch_first=True)[:-1]
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 3}


TASK = Task(Bag, texts, collate)
test_conformance = algorithm_suite(LengthGrouping, task=TASK, invalid=[{"window": 1}, {"lengths": [1, 2]}])


class Lengths(Callback):
    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        self.seen.append(sorted(state.batch["input_ids"][:, 0].tolist()))


def test_each_epoch_visits_every_sample_in_batches_of_neighbours():
    lengths = Lengths()
    TASK.fit(algorithms=[LengthGrouping()], callbacks=[lengths], max_duration="6ep")
    epochs = [lengths.seen[first : first + 3] for first in range(0, 18, 3)]
    assert all(sorted(epoch) == [list(range(first, first + 8)) for first in (1, 9, 17)] for epoch in epochs)
    assert any(epoch != epochs[0] for epoch in epochs)


@pytest.mark.parametrize("seed", range(5))
def test_regrouping_keeps_the_samples_and_the_sizes_and_never_adds_padding(seed):
    rng = random.Random(seed)
    count, size = rng.randrange(20, 200), rng.randrange(2, 9)
    lengths = torch.tensor([rng.randrange(1, 100) for _ in range(count)])
    before = [batch.tolist() for batch in torch.arange(count).split(size)]
    after = list(group_by_length(before, lengths, window=rng.randrange(2, 9)))
    assert sorted(index for batch in after for index in batch) == list(range(count))
    assert list(map(len, after)) == list(map(len, before))
    assert sum(lengths[batch].max() for batch in after) <= sum(lengths[batch].max() for batch in before)


def test_batches_that_are_padded_to_one_length_get_a_warning():
    loader = DataLoader(texts(), 8, collate_fn=functools.partial(collate, width=32))
    with pytest.warns(NoEffectWarning, match="padded to one length"):
        TASK.fit(algorithms=[LengthGrouping()], train_dataloader=loader)


def test_data_without_a_mask_needs_lengths():
    loader = DataLoader(texts(), 8, collate_fn=lambda rows: collate(rows)["input_ids"])
    with pytest.raises(ValueError, match="lengths="):
        TASK.fit(algorithms=[LengthGrouping()], train_dataloader=loader)
