import pytest
from PIL import features

from composer.datasets import image_folder
from composer_data_vision import pack


def lay_out(sets, folders):
    for folder in folders.split():
        sets.image(f"{folder}/0.png")
    return sets.root


def classes(root):
    return image_folder(root, split="train", batch_size=1, num_workers=0).dataset.classes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("pets/train/cat pets/train/dog pets/val/cat", "Give .*pets as the root"),
        ("pets/cat pets/dog", "Give .*pets as the root"),
        ("pets/train/cat pets/val/cat cars/train/van", "pets would be one class, mixing train, val"),
        ("cat/train cat/test dog/train dog/test", "ROOT/SPLIT/CLASS"),
        ("train_set/a train_set/b test_set/a test_set/b", "train_set, test_set .* look like splits"),
        ("s_train/s_train/a s_train/s_train/b s_test/s_test/a s_pred/s_pred", "give .*s_train.s_train as the root"),
        ("train/train/cat train/train/dog test/test", "the one class train, which holds cat, dog"),
        ("train test", "test, train in .* may be splits"),
        ("train test1", "may be splits"),
        ("Train_Images/cat Train_Images/dog test_images", "may be splits"),
        ("train-jpg PublicTest val_v2", "may be splits"),
        ("seg_train seg_test", "may be splits"),
        ("train2017 val2017 unlabeled2017", "may be splits"),
        ("bus/day car/day train/day train/night", "has train, named like a split, .*: bus, car"),
        ("control/day1 test/day1 invalid/day1", "has test, named like a split, .*: control, invalid"),
    ],
)
def test_a_layout_that_would_be_misread_is_refused(sets, tmp_path, folders, message):
    with pytest.raises(ValueError, match=message):
        classes(lay_out(sets, folders))
    with pytest.raises(ValueError, match=message):
        pack(sets.root, tmp_path / "images.pack")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["extra/cat/0.png"], "images in extra under"),
        (["train/cow/0.txt"], "cow is not a class"),
        (["train/cat/0.dng"], r"cannot read 1 images such as .*0\.dng"),
        ([f"train/{number}.png" for number in range(10)], "10 images directly in"),
    ],
)
def test_what_is_left_out_is_named(sets, files, message):
    for name in files:
        sets.image(name, format="PNG")
    with pytest.warns(UserWarning, match=message):
        assert classes(sets.folder()) == ["cat", "dog"]


def test_a_single_class_is_pointed_out(sets):
    with pytest.warns(UserWarning, match="only one class, cat"):
        classes(lay_out(sets, "cat"))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("daisy rose flowers/daisy flowers/rose", "flowers is taken for a class, but holds the other classes"),
        ("train/a train/b train/copy/a train/copy/b", "copy is taken for a class"),
        ("images masks", "images, masks .* segmentation"),
        ("train train_masks", "segmentation"),
        ("train/Images train/Labels test/Images", "segmentation"),
    ],
)
def test_a_folder_that_is_hardly_a_class_is_pointed_out(sets, folders, message):
    with pytest.warns(UserWarning, match=message):
        classes(lay_out(sets, folders))


@pytest.mark.parametrize(("link", "target"), [("test", "train"), ("val/dog", "../train/dog")])
def test_a_link_from_an_evaluation_split_to_the_training_images_is_pointed_out(sets, link, target):
    (lay_out(sets, "train/cat train/dog val/cat") / link).symlink_to(target)
    with pytest.warns(UserWarning, match="scores training images"):
        classes(sets.root)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/a train/b test . train", ["a", "b"]),
        ("train/bus/day train/train/day", ["bus", "train"]),
        ("test_tube train_station", ["test_tube", "train_station"]),
        ("bus car train", ["bus", "car", "train"]),
        ("a/day a/night b/day", ["a", "b"]),
        ("mask no_mask", ["mask", "no_mask"]),
        ("cat dog/cat", ["cat", "dog"]),
    ],
)
def test_sound_layouts_and_stray_files_pass_in_silence(sets, folders, expected):
    for name in ("folder.ico", "empty/Thumbs.db"):
        sets.image(name, format="PNG")
    assert classes(lay_out(sets, folders)) == expected


def test_each_format_that_pillow_reads_counts(sets):
    formats = [*(["avif"] if "avif" in features.get_supported() else []), "pnm", "tga"]
    for name in formats:
        sets.image(f"{name}/0.{name}")
    dataset = image_folder(sets.root, split="train", batch_size=1, size=8, num_workers=0).dataset
    assert [dataset.classes[dataset[index][1]] for index in range(len(dataset))] == formats


@pytest.mark.parametrize("folders", ["train test masks", "train_images/cat train_images/dog mystery"])
def test_what_may_be_splits_among_other_folders_is_pointed_out(sets, folders):
    with pytest.warns(UserWarning, match="may be splits"):
        classes(lay_out(sets, folders))


@pytest.mark.filterwarnings("ignore:Links such as")
@pytest.mark.parametrize(
    "links",
    [
        {"cat/all": "."},
        {"cat/up": "..", "cat/inner/top": "../../.."},
        {"all": "."},
        {"cat/a_link": "inner"},
        {"cat/dogs": "../dog", "dog/cats": "../cat/inner"},
        {"cat/knot": "knot"},
    ],
)
def test_links_to_folders_bring_no_image_twice(sets, links):
    lay_out(sets, "cat cat/inner dog")
    for name, target in links.items():
        (sets.root / name).symlink_to(target)
    dataset = image_folder(sets.root, split="train", batch_size=1).dataset
    expected = [("cat/0.png", 0), ("cat/inner/0.png", 0), ("dog/0.png", 1)]
    assert dataset.samples == [(str(sets.root / name), label) for name, label in expected]


def test_links_to_folders_elsewhere_are_followed_in_order_of_name(sets):
    lay_out(sets, "store/cats store/more pets/dog/b")
    (sets.root / "pets/cat").symlink_to("../store/cats")
    (sets.root / "pets/dog/a").symlink_to("../../store/more")
    dataset = image_folder(sets.root / "pets", split="train", batch_size=1).dataset
    expected = [str(sets.root / "pets" / name / "0.png") for name in ("cat", "dog/a", "dog/b")]
    assert [path for path, _ in dataset.samples] == expected
