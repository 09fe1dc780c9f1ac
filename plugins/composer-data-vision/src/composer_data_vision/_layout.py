"""Telling which folders under a root are splits and which are classes, and objecting where that is in doubt."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from composer_data_vision._checks import SPLIT_NAMES, warn
from composer_data_vision._files import has_image, image_extensions, suffix_of
from composer_data_vision._walking import files_under, is_stray, subfolders

_LIKE_TRAIN = re.compile(r"(?<![a-z])train(ing)?(set|data|images)?(?![a-z])")
_LIKE_EVAL = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|eval(uation)?|dev)(set|data|images)?(?![a-z])")
_FILLER = re.compile("images?|imgs?|photos|pics|data|set|files|jpe?g|png|tiff?|public|private|resized|stage|final")
_TRAINING_SPLIT = re.compile("train(ing)?(labell?ed)?[ab]?")
_OTHER_SPLIT = re.compile(
    "(test(ing)?|val(id(ation)?)?|eval(uation)?|dev|pred(ict)?|submission|(?=unl))(unlabell?ed)?[ab]?"
)
_IMAGES = re.compile("train(ing)?|(train(ing)?[-_ ]?)?(images?|imgs?)")
_MASKS = re.compile("(train(ing)?)?(masks?|labels?|annotations?|groundtruth|gt)")
_PICTURES = ("avif", "heic", "heif", "jxl", "svg", "dcm", "dng", "cr2", "cr3", "nef", "arw", "exr")
_MOST_STRAY_IMAGES = 9  # a cover or a figure may lie beside the classes


def class_folders(folder: Path) -> list[Path]:
    return [path for path in subfolders(folder) if has_image(path)]


def check_splits(root: Path, splits: Mapping[str, Path]) -> None:
    """Object to folders of images beside the splits. A split without labels, as competitions have, is expected."""
    if "train" in splits:
        _check_training_split(splits["train"], [path for name, path in splits.items() if name != "train"])
    others = [path for path in class_folders(root) if path not in splits.values() and not _is_unlabelled_split(path)]
    if not others:
        return
    if "train" not in splits or (len(splits) == 1 and any(_share_classes(splits["train"], one) for one in others)):
        raise ValueError(
            f"{root} has {_names(splits.values())}, named like a split, beside other folders of images: "
            f"{_names(others)}. If they are all classes, move them into {root / 'train'}. If they are splits, name "
            "them train, val and test. Otherwise move the others away."
        )
    warn(f"The images in {_names(others)} under {root} are left out. The splits read are {_names(splits.values())}.")


def _check_training_split(train: Path, others: list[Path]) -> None:
    if (inner := _unwrapped(train)) != train and len(class_folders(inner)) > 1:
        raise ValueError(
            f"{train} would have the one class {inner.name}, which holds {_names(class_folders(inner))}. Move those up "
            f"into {train}, and likewise in the other splits, or give {inner} as the root and set holdout."
        )
    trained_on = {path.resolve() for path in subfolders(train)}
    if same := [path for split in others for path in subfolders(split) if path.resolve() in trained_on]:
        warn(f"A link makes {same[0]} the same folder as one in {train}, so it scores training images. Use holdout.")


def _unwrapped(folder: Path) -> Path:
    """Return ``train/train`` for ``train``, where an archive was unpacked into a folder of its own name."""
    inner = class_folders(folder)
    return inner[0] if [path.name.lower() for path in inner] == [folder.name.lower()] else folder


def check_unsplit(root: Path) -> None:
    """Refuse a root whose folders, about to be taken as classes, look like splits or like whole data sets."""
    classes = class_folders(root)
    cure = f"If these really are the classes, move them into {root / 'train'}."
    if len(classes) == 1 and class_folders(classes[0]) and not _loose_images(classes[0]):
        raise ValueError(f"{root} would have the one class {classes[0].name}. Give {classes[0]} as the root. {cure}")
    if (pair := _train_and_eval(classes)) and _share_classes(*map(_unwrapped, pair)):
        raise ValueError(
            f"{_names(pair)} in {root} look like splits. Arrange them as train/CLASS/ and test/CLASS/, or give "
            f"{_unwrapped(pair[0])} as the root and set holdout. {cure}"
        )
    _check_competition(root, classes, cure)
    for folder in classes:
        if pair := _train_and_eval(subfolders(folder)):
            raise ValueError(
                f"{folder} would be one class, mixing {_names(pair)}. Give it as the root if it is a data set, or else "
                f"arrange the images as ROOT/SPLIT/CLASS/. {cure}"
            )


def _check_competition(root: Path, classes: list[Path], cure: str) -> None:
    """Object to splits that share no class, because one has its labels in file names or a table, or has none."""
    training = [path for path in classes if _TRAINING_SPLIT.fullmatch(_stem(path))]
    others = [path for path in classes if _OTHER_SPLIT.fullmatch(_stem(path))]
    pairs = [(one, other) for one in classes if _LIKE_TRAIN.search(one.name.lower()) for other in _twins(one, classes)]
    splits = {*(training + others if training and others else ()), *(path for pair in pairs for path in pair)}
    message = (
        f"{_names(sorted(splits or training))} in {root} would be taken for classes, but may be splits. Put the "
        f"labelled images in {root / 'train' / 'CLASS'}, or give the folder that holds the classes as the root. {cure}"
    )
    if splits and len(splits) == len(classes):
        raise ValueError(message)
    if splits or any(len(class_folders(path)) > 1 for path in training):
        warn(message)


def _stem(folder: Path) -> str:
    """``Train_Images-v2`` is ``train``."""
    return _FILLER.sub("", re.sub("[^a-z]+", "", re.sub(r"v\d+|\d+x\d+", "", folder.name.lower())))


def _twins(training: Path, folders: list[Path]) -> list[Path]:
    """Return the folders with the same name but for the split, as ``seg_test`` has beside ``seg_train``."""
    rest = _LIKE_TRAIN.sub("*", training.name.lower())
    return [path for path in folders if path != training and _LIKE_EVAL.sub("*", path.name.lower()) == rest]


def labelled_images(folder: Path) -> list[tuple[str, str]]:
    """Return the path and class of each image in a split's folder, and warn of what seems meant to be among them."""
    readable, labelled = image_extensions(), []
    real = {inner: str(inner.resolve()) for inner in subfolders(folder)}
    classes = set(real.values())
    if len(classes) < len(real):
        warn(f"Two classes in {folder} are the same folder, through a link. Remove the link.")
    for inner in real:
        files = files_under(inner, elsewhere=classes - {real[inner]})
        images = [(path, inner.name) for path in files if suffix_of(path) in readable]
        if files and not images:
            warn(f"{inner} is not a class: it has no image that Pillow reads, only files such as {files[0]}.")
        elif unread := [path for path in files if suffix_of(path) in _PICTURES and suffix_of(path) not in readable]:
            warn(f"Pillow cannot read {len(unread)} images such as {unread[0]}, which are left out. Convert them.")
        labelled += images
    if labelled and (loose := _loose_images(folder)) > _MOST_STRAY_IMAGES:
        warn(f"{loose} images directly in {folder} are left out. Move each into the folder of its class.")
    return labelled


def check_classes(folder: Path, classes: list[Path]) -> None:
    """Warn of folders that are taken for classes, but are almost surely something else."""
    if len(classes) == 1:
        warn(f"{folder} has only one class, {classes[0].name}, so every label is 0. Give each class a folder there.")
    masks = [path for path in classes if _MASKS.fullmatch(_stem(path))]
    if masks and len(classes) == 2 and any(_IMAGES.fullmatch(path.name.lower()) for path in classes):
        warn(f"{_names(classes)} in {folder} are taken for two classes. Masks need a loader for segmentation.")
    for path in classes if len(classes) > 2 else ():
        if all((path / other.name).is_dir() for other in classes if other != path):
            warn(
                f"{path} is taken for a class, but holds the other classes again. If it is a copy of the data set, "
                "remove it or give it as the root."
            )


def _is_unlabelled_split(folder: Path) -> bool:
    return any(folder.name.lower() in SPLIT_NAMES[split] for split in ("val", "test")) and not class_folders(folder)


def _train_and_eval(folders: list[Path]) -> tuple[Path, Path] | None:
    train = next((path for path in folders if _LIKE_TRAIN.search(path.name.lower())), None)
    other = next((path for path in folders if path != train and _LIKE_EVAL.search(path.name.lower())), None)
    return (train, other) if train and other else None


def _share_classes(first: Path, second: Path) -> bool:
    return bool({path.name for path in class_folders(first)} & {path.name for path in class_folders(second)})


def _loose_images(folder: Path) -> int:
    readable = image_extensions()
    return sum(suffix_of(name) in readable and not is_stray(name) for name in os.listdir(folder))


def _names(folders: Iterable[Path]) -> str:
    names = [path.name for path in folders]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
