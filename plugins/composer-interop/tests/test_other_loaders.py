import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from composer import ComposerModel, Trainer
from composer_core import dist
from composer_core.testing import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot seek|set_vital|Resuming|This DataLoader will create)")
ROWS = [{"id": number} for number in range(14)]


class Ids(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.seen += batch["id"].tolist()
        return self.weight * batch["id"].float() / 100

    def loss(self, outputs, batch):
        return outputs.square().mean()


def trainer_for(loader, duration="1ep", **arguments):
    model = Ids()
    common = {"optimizers": torch.optim.SGD(model.parameters(), 0.1), "device": "cpu", "progress_bar": False, "seed": 1}
    return Trainer(model=model, train_dataloader=loader, max_duration=duration, **common, **arguments)


def seen(loader, duration="1ep", **arguments):
    trainer = trainer_for(loader, duration, **arguments)
    trainer.fit()
    return trainer.state.model.seen


class Streaming(IterableDataset):
    """The protocol of MosaicML's StreamingDataset: it counts its own epochs, and is told the samples taken."""

    epoch_size, next_epoch, resumed = len(ROWS), 0, {"epoch": -1, "sample_in_epoch": 0}

    def _place(self, epoch):
        return (epoch, 0) if self.resumed["epoch"] < epoch else (self.resumed["epoch"], self.resumed["sample_in_epoch"])

    def __iter__(self):
        epoch, start = self._place(self.next_epoch)
        assert start <= self.epoch_size
        self.next_epoch = epoch + 1
        yield from random.Random(epoch).sample(ROWS, len(ROWS))[start:][dist.get_global_rank() :: dist.get_world_size()]

    def state_dict(self, num_samples, from_beginning):
        epoch, start = self._place(self.next_epoch - 1)
        return {"epoch": epoch, "sample_in_epoch": num_samples + (0 if from_beginning else start)}

    def load_state_dict(self, state):
        self.resumed = state


def hub_stream():
    import datasets

    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=2)


def prepared():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(ROWS, 4, True), num_processes=1, process_index=0, put_on_device=False)


def of_nodes():
    order = nodes.SamplerWrapper(torch.utils.data.DistributedSampler(ROWS, 1, 0))
    return nodes.Loader(nodes.Mapper(nodes.Batcher(order, 4, drop_last=False), lambda ids: {"id": torch.tensor(ids)}))


LOADERS = {
    "stateful": lambda: StatefulDataLoader(ROWS, 4, shuffle=True),
    "stateful sampler": lambda: StatefulDataLoader(ROWS, 4, sampler=StatefulDistributedSampler(ROWS, 1, 0)),
    "stateful, torch's sampler": lambda: StatefulDataLoader(ROWS, 4, sampler=SubsetRandomSampler(range(14))),
    "stateful, generator": lambda: StatefulDataLoader(ROWS, 4, True, generator=torch.Generator().manual_seed(3)),
    "nodes": of_nodes,
    "hub stream": lambda: DataLoader(hub_stream(), 4),
    "shuffled hub stream": lambda: DataLoader(hub_stream().shuffle(seed=1, buffer_size=6).map(dict), 4),
    "stateful over a shuffled hub stream": lambda: StatefulDataLoader(hub_stream().shuffle(seed=1, buffer_size=6), 4),
    "streaming": lambda: DataLoader(Streaming(), 4),
    "accelerate": prepared,
}


@pytest.mark.parametrize("subset", [-1, 2])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_resumed_inside_and_between_epochs_sees_the_samples_of_an_unbroken_one(tmp_path, kind, subset):
    def run(duration, **arguments):
        torch.manual_seed(0)
        return seen(LOADERS[kind](), duration, train_subset_num_batches=subset, **arguments)

    expected = run("11ba")
    pieces = [run(f"{end}ba", save_folder=tmp_path, autoresume=True) for end in (1, 3, 4, 6, 7, 11)]
    assert [number for piece in pieces for number in piece] == expected
    assert subset > 0 or sorted(expected[:14]) == sorted(expected[14:28]) == list(range(14))


@pytest.mark.parametrize("interval", ["4ba", "1ep"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_checkpoint_at_an_epochs_last_batch_or_just_after_it_resumes_with_the_next_epoch(tmp_path, kind, interval):
    torch.manual_seed(0)
    unbroken = trainer_for(LOADERS[kind](), "3ep", save_folder=tmp_path, save_interval=interval)
    unbroken.fit()
    assert seen(LOADERS[kind](), "3ep", load_path=unbroken.saved_checkpoints[1]) == unbroken.state.model.seen[28:]


def test_only_a_loader_whose_state_leaves_something_out_is_replayed(tmp_path):
    for kind in ("hub stream", "shuffled hub stream", "stateful", "stateful sampler", "stateful, generator"):
        replays = kind in ("shuffled hub stream", "stateful, generator")
        seen(LOADERS[kind](), "2ba", save_folder=tmp_path / kind)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen(LOADERS[kind](), "3ba", save_folder=tmp_path / kind, autoresume=True)
        assert any("loaded again" in str(one.message) for one in caught) == replays


@pytest.fixture
def _core_alone(monkeypatch):
    monkeypatch.setattr("composer_interop.adapt_loader", lambda loader: None)


@pytest.mark.usefixtures("_core_alone")
@pytest.mark.parametrize("kind", ["shuffled hub stream", "stateful over a shuffled hub stream", "accelerate"])
def test_the_core_alone_replays_a_loader_whose_state_is_not_its_position(tmp_path, kind):
    pieces = [seen(LOADERS[kind](), end, save_folder=tmp_path, autoresume=True) for end in ("2ba", "5ba", "7ba")]
    assert [number for piece in pieces for number in piece] == seen(LOADERS[kind](), "7ba")


@pytest.mark.usefixtures("_core_alone")
def test_the_core_alone_names_this_package_when_it_resumes_torchdata(tmp_path):
    seen(of_nodes(), save_folder=tmp_path)
    with pytest.warns(UserWarning, match="skip samples.*composer-interop"):
        seen(of_nodes(), "2ep", save_folder=tmp_path, autoresume=True)


def test_a_flattening_collator_without_bounds_is_warned_of():
    from transformers import DataCollatorWithFlattening

    with pytest.warns(UserWarning, match="one sample.*return_flash_attn_kwargs"):
        trainer_for(DataLoader([{"input_ids": [1, 2]}], collate_fn=DataCollatorWithFlattening()))


def test_two_ranks_take_each_sample_once(tmp_path):
    def run():
        import datasets

        torch.manual_seed(dist.get_global_rank())
        own, results = ROWS[dist.get_global_rank() :: 2], {}
        for name, make in {
            "shuffled": lambda: StatefulDataLoader(ROWS, 2, shuffle=True),
            "own dataset": lambda: StatefulDataLoader(own, 2),
            "sampler": lambda: StatefulDataLoader(ROWS, 2, sampler=StatefulDistributedSampler(ROWS)),
            "streaming": lambda: DataLoader(Streaming(), 2),
        }.items():
            saving = {"save_folder": tmp_path / name, "autoresume": True}
            results[name] = seen(make(), "2ba", **saving) + seen(make(), "1ep", **saving)
        table = datasets.Dataset.from_list(ROWS)
        results["table"] = seen(DataLoader(table.with_format("torch"), 2))
        with pytest.raises(ValueError, match="different datasets"):
            trainer_for(DataLoader(table.shard(2, dist.get_global_rank()), 2))
        odd, trainer = ROWS[:5], trainer_for(None)
        kinds = (DataLoader, StatefulDataLoader)
        outputs = [trainer.predict(kind(odd, 2, sampler=StatefulDistributedSampler(odd))) for kind in kinds]
        return results, [len(torch.cat(one)) for one in outputs]

    (first, predicted), (second, _) = on_ranks(run)
    assert {name: sorted(first[name] + second[name]) for name in first} == {name: list(range(14)) for name in first}
    assert len(first) == 5 and predicted == [5, 5]
