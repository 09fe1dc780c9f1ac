"""The order of samplers, loaders with an iterator of their own, and what microbatches and the clock make of a batch."""

import copy
import random
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import rnn
from torch.utils import data

from composer import ComposerModel, DataSpec, Trainer
from composer.models import ComposerClassifier
from composer_core import batches, dist
from composer_core.data._order import SamplerOrder
from composer_core.data._samplers import Items, items_of
from composer_core.testing import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot seek|Resuming)")
MANY = range(2500)
SAMPLERS = {
    "random": lambda: data.RandomSampler(MANY),
    "generator": lambda: data.RandomSampler(MANY, generator=torch.Generator().manual_seed(2)),
    "fewer": lambda: data.RandomSampler(MANY, num_samples=70),
    "more": lambda: data.RandomSampler(MANY, num_samples=6000),
    "subset": lambda: data.SubsetRandomSampler(np.arange(5, 3000, 2)),
    "weighted": lambda: data.WeightedRandomSampler(range(1, 2501), 3001),
    "weighted, few": lambda: data.WeightedRandomSampler(range(1, 2501), 3),
    "weighted, one over": lambda: data.WeightedRandomSampler(range(1, 2501), 15),
    "weighted, once each": lambda: data.WeightedRandomSampler(range(1, 2501), 2000, replacement=False),
    "weighted, all once": lambda: data.WeightedRandomSampler([0, 1e-9, 5] * 900, 1800, replacement=False),
    "subset of a tensor": lambda: data.SubsetRandomSampler(torch.arange(5, 3000, 2)),
    "subclass": lambda: type("Mine", (data.RandomSampler,), {})(MANY),
    "own iterator": lambda: type("Mine", (data.RandomSampler,), {"__iter__": lambda self: iter([3, 1])})(MANY),
    "large batches": lambda: data.BatchSampler(data.RandomSampler(MANY), 1100, True),
    "tuples": lambda: [(1, 2), (3,), ()],
    "padded": lambda: data.DistributedSampler(range(5000), 3, 2, seed=4),
    "dropped": lambda: data.DistributedSampler(range(5000), 3, 1, drop_last=True),
    "more ranks than samples": lambda: data.DistributedSampler(range(2), 7, 5, shuffle=False),
    "batches": lambda: data.BatchSampler(data.RandomSampler(MANY), 7, False),
    "other keys": lambda: [-1, 2**63, 2**70, True, "a", (1, 2), [], [[1], [np.int32(2)]]],
    "large numbers": lambda: [-1, 2**63],
    "empty batches": lambda: [[], []],
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_packed_order_is_the_samplers_own(kind):
    torch.manual_seed(0)
    expected = list(SAMPLERS[kind]())
    torch.manual_seed(0)
    items = Items(iter(items_of(SAMPLERS[kind]())))
    assert repr(list(items)) == repr(expected) and len(items) == len(expected)


def in_batches(source):
    return data.BatchSampler(data.RandomSampler(source), 2000, drop_last=False)


@pytest.mark.parametrize("kind", [data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, in_batches])
def test_an_epochs_order_holds_no_python_object_for_each_sample(kind):
    order = SamplerOrder(kind(range(100_000)), seed=0)
    tracemalloc.start()
    try:
        for epoch in range(2):
            next(order(epoch, None))
        assert tracemalloc.get_traced_memory()[1] < 8 * 100_000
    finally:
        tracemalloc.stop()


class Ids(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.seen += batch.tolist()
        return self.weight * batch / 100

    def loss(self, outputs, batch):
        return outputs.square().mean()


def build(loader, duration="1ep", model=None, **arguments):
    model = model or Ids()
    common = {"optimizers": torch.optim.SGD(model.parameters(), 0.1), "device": "cpu", "progress_bar": False, "seed": 1}
    return Trainer(model=model, train_dataloader=loader, max_duration=duration, **common, **arguments)


def seen(*arguments, **named):
    trainer = build(*arguments, **named)
    trainer.fit()
    return trainer.state.model.seen


class OwnIterator(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Stream(data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


def with_generator():
    return OwnIterator(range(12), 4, shuffle=True, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(("interval", "samples"), [("2ba", 16), ("3ba", 24), ("1ep", 24)])
def test_a_replayed_loader_with_a_generator_of_its_own_resumes_in_later_epochs(tmp_path, interval, samples):
    unbroken = build(with_generator(), "4ep", save_folder=tmp_path, save_interval=interval)
    unbroken.fit()
    resumed = seen(with_generator(), "4ep", load_path=unbroken.saved_checkpoints[1])
    assert resumed == unbroken.state.model.seen[samples:]


def test_a_sampler_inside_the_batch_sampler_of_such_a_loader_is_told_the_epoch():
    sampler, expected = data.DistributedSampler(range(12), 1, 0), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += list(sampler)
    assert seen(OwnIterator(range(12), batch_sampler=data.BatchSampler(sampler, 4, False)), "2ep") == expected


def test_a_loader_that_wraps_torchs_iterator_is_read_through_it():
    class Doubling(data.DataLoader):
        def _get_iterator(self):
            return (2 * batch for batch in super()._get_iterator())

    assert seen(Doubling(range(6), 2)) == [0, 2, 4, 6, 8, 10]


def test_a_later_fit_on_the_same_stream_goes_on_in_its_epoch():
    loader = with_generator()
    trainer = build(loader, "2ba")
    trainer.fit()
    trainer.fit(train_dataloader=loader, duration="4ba")
    assert trainer.state.model.seen == seen(with_generator(), "6ba")


def test_a_stream_that_replays_in_another_order_is_warned_of(tmp_path):
    def run(order, duration):
        numbers = random.Random(order).sample(range(20), 20)
        seen(data.DataLoader(Stream(numbers), 4), duration, save_folder=tmp_path, autoresume=True)

    run(0, "1ba")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not repeat")
        run(0, "2ba")
    with pytest.warns(UserWarning, match="does not repeat.*set_epoch"):
        run(1, "3ba")


def test_ranks_that_hold_different_datasets_are_not_sharded_again_in_silence():
    def run():
        rank = dist.get_global_rank()
        own = list(range(rank, 8, 2))
        for loader in (
            data.DataLoader(data.Subset(range(8), own), 2),
            data.DataLoader(range(8), 2, sampler=data.SubsetRandomSampler(own)),
            data.DataLoader(range(4 + rank), 2),
        ):
            with pytest.raises(ValueError, match="different datasets.*sharded=True"):
                build(loader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            build(data.DataLoader(data.Subset(range(8), [1, 2, 5]), 2))
            meant = seen(DataSpec(data.DataLoader(own, 2), sharded=True))
            assert not caught
            build(data.DataLoader(own, 2))
        return meant, [str(one.message) for one in caught]

    (first, (told,)), (second, _) = on_ranks(run)
    assert "different datasets" in told and sorted(first + second) == list(range(8))


def test_ranks_that_would_train_on_the_same_data_are_refused_before_the_first_step():
    def outcome(loader):
        model = Ids()
        try:
            return seen(loader, model=model)
        except ValueError as error:
            return f"{len(model.seen)} samples: {error}"

    def run():
        own = range(dist.get_global_rank(), 8, 2)
        same = [OwnIterator(range(8), 2, shuffle=True), data.DataLoader(Stream(range(8)), 2)]
        split = [
            OwnIterator(range(8), 2, sampler=dist.get_sampler(range(8))),
            OwnIterator(range(8), 2, sampler=data.SubsetRandomSampler(own)),
            OwnIterator(own, 2),
            data.DataLoader(Stream(own), 2),
        ]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            build(None).predict(same[1])
            build(None).predict(OwnIterator(range(5), 2, sampler=dist.get_sampler(range(5))))
            build(data.DataLoader(range(8), sampler=data.DistributedSampler(range(8), 1, 0)))
        meant = outcome(DataSpec(same[1], sharded=True))
        return list(map(outcome, same)), list(map(outcome, split)), meant, " ".join(str(one.message) for one in caught)

    first, second = on_ranks(run)
    assert all(one.startswith("0 samples") and "DistributedSampler" in one for one in first[0] + second[0])
    assert [sorted(one + other) for one, other in zip(first[1], second[1], strict=True)] == [list(range(8))] * 4
    assert first[2] == list(range(8))
    assert all(words in first[3] for words in ("same batch", "pads 5 samples to 6", "among 1 ranks"))


@pytest.mark.parametrize("lengths", [(5, 4, 4, 2, 1), (2, 5, 1, 4, 4)])
def test_packed_sequences_are_counted_split_and_moved_by_sequence(lengths):
    sequences = [torch.randn(length, 2) for length in lengths]
    batch = rnn.pack_sequence(sequences, enforce_sorted=lengths[0] == 5), torch.arange(5)
    assert batches.count_samples(batch) == batches.count_samples(batch[0]) == 5
    for part, rows in [*batches.split_batch(batch, 2), batches.select_rows(batch, torch.tensor([4, 0, 2]))]:
        torch.testing.assert_close(rnn.unpack_sequence(part), [sequences[row] for row in rows])
    moved, _ = batches.map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


def test_jagged_and_sparse_tensors_are_split_by_row():
    ragged, dense = [torch.randn(length) for length in (2, 5, 1)], torch.eye(3)
    batch = {"jagged": torch.nested.nested_tensor(ragged, layout=torch.jagged), "sparse": dense.to_sparse()}
    last = batches.split_batch(batch, 2)[1]
    torch.testing.assert_close((list(last["jagged"].unbind()), last["sparse"].to_dense()), (ragged[2:], dense[2:]))


def test_an_object_that_microbatches_would_share_whole_is_warned_of():
    graph = type("Graph", (), {"to": lambda self, device: self})()
    with pytest.warns(UserWarning, match="whole of its Graph.*batch_type"):
        batches.split_batch((graph, torch.arange(4)), 2)


def test_rows_outside_a_batchs_fields_are_warned_of():
    class Tagged(dict):
        pass

    labels, tagged = torch.arange(4), Tagged(labels=torch.arange(4))
    tagged.words, tagged.languages = list("abcd"), ["en", "fr"]
    for batch, name in ((tagged, "Tagged's words"), ((SimpleNamespace(x=labels), labels), "SimpleNamespace's x")):
        with pytest.warns(UserWarning, match=f"whole of its {name}.*composer-interop"):
            batches.split_batch(batch, 2)


def test_a_list_that_may_be_samples_or_fields_is_not_split_in_silence():
    images = [torch.ones(3, 2, 2)] * 3
    for batch in ((images, torch.arange(3)), (images * 2, images * 2)):
        with pytest.warns(UserWarning, match="each have 3 rows.*Rows"):
            batches.split_batch(batch, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(batches.split_batch((batches.Rows(images), torch.arange(3)), 2)[1][0]) == 1
        assert len(batches.split_batch((images[:2], torch.arange(3)), 2)[1][0]) == 2


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_compressed_sparse_tensors_are_split_by_row(layout):
    part = batches.split_batch(torch.eye(4).to_sparse(layout=layout), 3)[1]
    assert part.layout is layout and part.to_dense().tolist() == [[0, 0, 0, 1]]


def test_tokens_that_the_attention_mask_hides_are_not_counted():
    ids, count = torch.ones(2, 4, dtype=torch.long), DataSpec([]).count
    assert count({"input_ids": ids, "attention_mask": torch.tensor([[0, 0, 0, 1], [1, 1, 2, 2]])}) == (2, 5)
    assert count({"input_ids": ids, "attention_mask": torch.zeros(2, 1, 4, 4)}) == count({"input_ids": ids}) == (2, 8)


def flat():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3))


def convolved(kernel):
    return nn.Sequential(nn.Conv2d(1, 3, kernel), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("make", "size", "pieces"),
    [
        (flat, 4, [[4, 3, 2]]),
        (flat, 2, [[2, 2], [2, 3]]),
        (lambda: convolved(2), 4, [[3, 2], [4, 4], [3, 2]]),
        (lambda: convolved(2), 3, [[3, 3], [2, 2]]),
        (lambda: convolved(1), 4, [[4, 1], [4, 4], [4, 1]]),  # it has four values a channel
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), 4, [[4, 1]]),
    ],
)
def test_a_lone_sample_is_avoided_just_where_batch_norm_cannot_take_it(make, size, pieces):
    net = make()
    loader = [(torch.randn(sum(sizes), 1, 2, 2), torch.arange(sum(sizes)) % 3) for sizes in pieces]
    plain = copy.deepcopy(net)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for (inputs, labels), sizes in zip(loader, pieces, strict=True):
        optimizer.zero_grad()
        cross_entropy(torch.cat([plain(piece) for piece in inputs.split(sizes)]), labels).backward()
        optimizer.step()
    build(loader, model=ComposerClassifier(net, num_classes=3), device_train_microbatch_size=size).fit()
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


def test_batch_norm_with_microbatches_of_one_is_refused_by_name():
    loader = [(torch.randn(4, 4), torch.arange(4) % 3)]
    with pytest.raises(ValueError, match="BatchNorm.*device_train_microbatch_size"):
        build(loader, model=ComposerClassifier(flat(), num_classes=3), device_train_microbatch_size=1).fit()
