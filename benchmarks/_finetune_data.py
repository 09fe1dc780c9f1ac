"""The data of the fine-tuning benchmark: a folder with the splits ``train`` and ``test``, as class folders or CSV."""

import csv
import random
from pathlib import Path

_HELD_OUT = 0.2


def prepared(data: Path, folder: Path, holdout: bool, rows: int | None) -> Path:
    """Fill ``folder`` with ``rows`` training samples. With ``holdout``, other training samples are its test split."""
    is_table = (data / "train.csv").exists()
    train, test = (
        rows_of(data, split) if is_table else sorted(data.glob(f"{split}/*/*")) for split in ("train", "test")
    )
    train = random.Random(0).sample(train, len(train))
    if holdout:
        train, test = train[: -round(_HELD_OUT * len(train))], train[-round(_HELD_OUT * len(train)) :]
    for split, samples in {"train": train[:rows], "test": test}.items():
        (_write_table if is_table else _link_images)(folder / split, samples)
    return folder


def rows_of(data: Path, split: str) -> list[list[str]]:
    """Return the text and the label of each row."""
    with (data / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def _write_table(path: Path, rows: list[list[str]]) -> None:
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "label"], *rows])


def _link_images(folder: Path, images: list[Path]) -> None:
    for image in images:
        (folder / image.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / image.parent.name / image.name).symlink_to(image.absolute())
