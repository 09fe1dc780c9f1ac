import re

import pytest
import torch

from composer import ComposerModel, Trainer, datasets
from composer_core.batches import tensors_in
from composer_data_vision import pack

pytestmark = pytest.mark.filterwarnings("ignore:Using the bundled sample")


def packed(sets):
    pack(sets.folder(), sets.root / "images.pack", size=16)
    return sets.root / "images.pack"


FROM_FILES = {
    "mnist": lambda sets: {"root": sets.mnist(), "pad": 2, "flip": "alternating"},
    "cifar10": lambda sets: {"root": sets.cifar()},
    "image_folder": lambda sets: {"root": sets.folder(), "size": 8},
    "webdataset": lambda sets: {"root": sets.webdataset(), "size": 8},
    "packed_images": lambda sets: {"root": packed(sets), "min_scale": 0.5},
    "ade20k": lambda sets: {"root": sets.ade20k(), "size": 8},
    "coco": lambda sets: {"root": sets.coco(), "size": 8},
    "brats": lambda sets: {"root": sets.brats("decathlon"), "size": 8},
}
ALL = FROM_FILES | {
    "coco with a worker": lambda sets: {"root": sets.coco(), "size": 8, "num_workers": 1},
    "synthetic_images": lambda sets: {"num_samples": 10},
    "fashion_scenes": lambda sets: {"num_samples": 10, "task": "detection"},
}


class Recorder(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, batch):
        self.seen.append(list(tensors_in(batch)))
        return self.weight

    def loss(self, outputs, batch):
        return outputs.square()


@pytest.mark.parametrize("name", ALL)
def test_a_run_resumed_inside_an_epoch_sees_the_same_batches(sets, tmp_path, name):
    options = ALL[name](sets)

    def seen(duration, **arguments):
        model, loader = Recorder(), getattr(datasets, name.split()[0])(split="train", batch_size=4, **options)
        arguments |= {"optimizers": torch.optim.SGD(model.parameters()), "seed": 1, "progress_bar": False}
        Trainer(model=model, train_dataloader=loader, max_duration=duration, device="cpu", **arguments).fit()
        return model.seen

    whole, start = seen("6ba"), seen("4ba", save_folder=tmp_path / "run", save_interval="4ba")
    rest = seen("6ba", load_path=tmp_path / "run/latest-rank0.pt")
    torch.testing.assert_close(start + rest, whole, atol=0, rtol=0)
    assert not torch.equal(whole[0][0], whole[3][0])


@pytest.mark.parametrize("name", [*FROM_FILES, "fashion_mnist", "fashion_scenes", "cifar100", "imagenet"])
@pytest.mark.parametrize("inner", ["missing", "."])
def test_a_missing_or_empty_root_is_named_with_the_layout(tmp_path, name, inner):
    with pytest.raises(FileNotFoundError, match=f"{re.escape(str(tmp_path / inner))}.*Expected"):
        getattr(datasets, name)(tmp_path / inner, split="train", batch_size=2)


@pytest.mark.parametrize("name", FROM_FILES)
def test_an_unknown_split_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="split must be"):
        getattr(datasets, name)(tmp_path, split="dev", batch_size=2)


@pytest.mark.parametrize("name", ["mnist", "image_folder", "webdataset", "brats", "fashion_scenes"])
def test_a_share_held_out_of_training_is_not_augmented(sets, name):
    loader = getattr(datasets, name)(split="train", batch_size=4, **ALL[name](sets))
    whole = getattr(loader, "dataset", loader)
    first, second = ([sample[0] for sample in whole.hold_out(0.5)[1]] for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_holding_out_splits_images_cases_and_items_without_overlap(sets):
    arguments = {"split": "train", "batch_size": 100}
    kept, held = (next(iter(part))[1].tolist() for part in datasets.mnist(sets.mnist(), **arguments).hold_out(0.3))
    assert len(held) == 3 and sorted(kept + held) == list(range(10))

    whole = datasets.image_folder(sets.folder(), **arguments).dataset
    kept, held = (part.samples for part in whole.hold_out(0.3))
    assert kept and held and sorted(kept + held) == whole.samples

    kept, held = map(len, datasets.brats(sets.brats(), holdout=1, **arguments).dataset.hold_out(0.3))
    assert kept + held == 4 * 3 and held in (3, 6, 9)

    scenes = datasets.fashion_scenes(num_samples=10, **arguments).hold_out(0.3)
    kept, held = ({item.numpy().tobytes() for item in part._items} for part in scenes)
    assert [part.num_samples for part in scenes] == [7, 3] and kept.isdisjoint(held)
