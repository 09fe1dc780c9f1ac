import hashlib
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

from composer import ComposerModel, Trainer
from composer.datasets import brats, image_folder, webdataset

RELEASE_1 = Path(__file__).parent / "release_1_holdout.pt"


def touch(root, names):
    """Listing reads no image."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"?")
    return root


def pets(root, numbers=range(200)):
    return touch(root, [f"{name}/{number:03}.png" for name in ("cat", "dog") for number in numbers])


def dataset(root, split, holdout):
    return image_folder(root, split=split, holdout=holdout, batch_size=1, num_workers=0).dataset


def names(part):
    return {"/".join(Path(path).parts[-2:]) for path, _ in part.samples}


def test_a_fraction_holds_out_the_names_whose_hash_falls_below_it(tmp_path):
    every = names(dataset(pets(tmp_path), "train", 0))
    lots = {name: int(hashlib.sha256(f"holdout/{name[:-4]}".encode()).hexdigest(), 16) / 2**256 for name in every}
    held = {name for name in every if lots[name] < 0.25}
    assert 75 < len(held) < 125
    assert (names(dataset(tmp_path, "val", 0.25)), names(dataset(tmp_path, "train", 0.25))) == (held, every - held)


@pytest.mark.parametrize(
    "held_out",
    [lambda root: dataset(root, "val", 0.2), lambda root: dataset(root, "train", 0.2).hold_out(0.2)[1]],
    ids=["holdout", "hold_out"],
)
def test_no_image_changes_sides_when_others_come_and_go_or_the_folder_moves(tmp_path, held_out):
    before = names(held_out(pets(tmp_path / "old")))
    root = shutil.move(tmp_path / "old", tmp_path / "new" / "train")
    touch(root, ["ant/0.png", "cat/+new.png"])
    (root / "dog/007.png").unlink()
    assert len(before) > 40
    assert before ^ names(held_out(root.parent)) <= {"ant/0.png", "cat/+new.png", "dog/007.png"}


def test_two_formats_of_an_image_are_on_one_side(tmp_path):
    touch(pets(tmp_path), [f"cat/{number:03}.jpg" for number in range(200)])
    held = [name[:-4] for name in names(dataset(tmp_path, "val", 0.2)) if "cat" in name]
    assert len(held) == 2 * len(set(held)) > 0


def test_a_count_is_met_exactly_and_a_new_image_displaces_at_most_one(tmp_path):
    before = names(dataset(pets(tmp_path), "val", 30))
    after = names(dataset(touch(tmp_path, ["cat/+new.png"]), "val", 30))
    assert len(before) == len(after) == 30 and len(before - after) <= 1


@pytest.mark.parametrize("holdout", [0.001, 0.7])
def test_neither_side_of_a_small_set_is_empty(tmp_path, holdout):
    pets(tmp_path, range(1))
    assert [len(dataset(tmp_path, split, holdout)) for split in ("train", "val")] == [1, 1]


def test_a_new_shard_moves_no_sample_of_the_others(sets):
    def held_out():
        part = webdataset(sets.root, split="train", batch_size=1).dataset.hold_out(0.3)[1]
        return {(member.shard.name, member.name) for member, _ in part.samples if member.shard.name == "train-1.tar"}

    members = {f"{number}.{ending}": b"1" for number in range(30) for ending in ("png", "cls")}
    sets.shard("train-1.tar", members)
    before = held_out()
    sets.shard("train-0.tar", members)
    assert held_out() == before != set()


class Labels(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, batch):
        self.seen += batch[1].tolist()
        return self.weight

    def loss(self, outputs, batch):
        return outputs.square()


def run_on(loader, duration, **arguments):
    model = Labels()
    options = {"optimizers": torch.optim.SGD(model.parameters()), "seed": 1, "progress_bar": False, "device": "cpu"}
    trainer = Trainer(model=model, train_dataloader=loader, max_duration=duration, **options, **arguments)
    trainer.fit()
    trainer.close()
    return trainer


@pytest.fixture
def numbered(sets):
    """Builds loaders of twelve images, each in a class of its own."""
    for number in range(12):
        sets.image(f"{number:02}/0.png")
    return lambda split: image_folder(sets.root, split=split, holdout=0.25, batch_size=2, size=4, num_workers=0)


def test_a_checkpoint_of_release_1_resumes_on_its_split_and_order_however_often(numbered, tmp_path):
    """The fixture is that release's run of these arguments after two batches, and the labels are what it saw next."""
    assert [label for _, label in numbered("val").dataset.samples] != [3, 7, 11]
    with pytest.warns(UserWarning, match="data version 1"):
        first = run_on(numbered("train"), "4ba", load_path=RELEASE_1, save_folder=tmp_path, save_interval="4ba")
        second = run_on(numbered("train"), "10ba", load_path=tmp_path / "latest-rank0.pt")
    assert first.state.model.seen + second.state.model.seen == [6, 2, 0, 5, 1, 1, 10, 0, 4, 9, 2, 6, 8, 5]


def test_weights_of_release_1_are_evaluated_on_what_they_never_saw(numbered):
    val, pinned = numbered("val"), numbered("val")
    by_name = list(pinned.dataset.samples)
    pinned.dataset.pin_data_version(2)
    with pytest.warns(UserWarning, match="data version 1"):
        trainer = Trainer(model=Labels(), load_path=RELEASE_1, load_weights_only=True, progress_bar=False, device="cpu")
        trainer.predict(DataLoader(ConcatDataset([val.dataset, pinned.dataset])))
    assert trainer.state.model.seen == [3, 7, 11, *(label for _, label in by_name)]


@pytest.mark.filterwarnings("ignore:.*data version")
def test_a_wrapper_that_counted_the_images_counts_again_or_is_refused_until_they_are_pinned(numbered):
    def seen(wrap, *version):
        images = numbered("train").dataset
        for one in version:
            images.pin_data_version(one)
        return run_on(wrap(images), "1ep", load_path=RELEASE_1, load_weights_only=True).state.model.seen

    def subset(images):
        return DataLoader(Subset(images, [2, 3]))

    in_order = seen(lambda images: DataLoader(images, sampler=DistributedSampler(images, 1, 0, shuffle=False)))
    assert in_order == [0, 1, 2, 4, 5, 6, 8, 9, 10] and seen(subset, 1) == [2, 4]
    with pytest.raises(ValueError, match=r"Subset .*pin_data_version\(1\)"):
        seen(subset)


@pytest.mark.filterwarnings("error:.*data version")
def test_a_new_run_resumes_on_the_split_by_name(numbered, tmp_path):
    kept = [label for _, label in numbered("train").dataset.samples]
    first = run_on(numbered("train"), "2ba", save_folder=tmp_path, save_interval="2ba")
    second = run_on(numbered("train"), "1ep", load_path=tmp_path / "latest-rank0.pt")
    assert sorted(first.state.model.seen + second.state.model.seen) == kept


def write_volume(path, array):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)


def test_brats_keeps_a_subjects_time_points_together(tmp_path):
    def subjects(part):
        return sorted(case.mask.parent.name[:-4] for case, _ in part._slices)

    for case in (f"BraTS-GLI-{subject:05}-{time}" for subject in range(12) for time in ("000", "001", "100")):
        touch(tmp_path, [f"{case}/{case}-{scan}.nii" for scan in ("t2f", "t1n", "t1c", "t2w")])
        write_volume(tmp_path / case / f"{case}-seg.nii", np.zeros((2, 2, 1), np.uint8))
    train, val = (brats(tmp_path, split=split, batch_size=1).dataset for split in ("train", "val"))
    parts = [subjects(part) for part in (*train.hold_out(0.3), val)]
    assert sum(map(len, parts)) == 36 and all(len(part) == 3 * len(set(part)) > 0 for part in parts)


def test_the_decathlons_tissues_get_the_numbers_of_brats_except_in_data_version_1(tmp_path):
    for case in ("BRATS_001", "BRATS_002"):
        write_volume(tmp_path / f"imagesTr/{case}.nii", np.ones((4, 4, 1, 4), np.float32))
        write_volume(tmp_path / f"labelsTr/{case}.nii", np.tile(np.uint8([0, 1, 2, 3])[:, None], (4, 1, 1)))
    slices = brats(tmp_path, split="val", batch_size=1, size=4).dataset
    assert slices[0][1][0].tolist() == [0, 2, 1, 3]
    slices.pin_data_version(1)
    assert slices[0][1][0].tolist() == [0, 1, 2, 3]
