"""Finding the samples to predict."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from composer_data_vision.files import images_under
from composer_finetune._finding import Found, Sample, input_columns, rows_of
from composer_finetune._photos import PhotoIndex, are_readable
from composer_finetune._tables import NAMED_SUFFIXES, read_table, read_text


class Row(NamedTuple):
    """What the predictions show of a sample, and what the model gets, which is ``None`` if it cannot be read."""

    shown: dict[str, Any]
    inputs: tuple[Any, ...] | None


def find_unlabelled(data: Any, of_images: bool, input: Sequence[str], usual: Sequence[str]) -> list[Row]:
    """Return every sample in order. ``usual`` are the columns of training."""
    path = Path(data).expanduser() if isinstance(data, (str, os.PathLike)) else None
    if path is not None and os.path.isfile(path) and path.suffix.lower() in NAMED_SUFFIXES:
        samples = _from_table(path, of_images, input, usual)
    else:
        items = [tuple(one) if isinstance(one, (tuple, list)) else (one,) for one in items_in(data, of_images, input)]
        samples = [(Sample(one, "", str(one[0]) if isinstance(one[0], os.PathLike) else one[0]), None) for one in items]
    if not samples:
        raise ValueError(f"There is nothing to predict in {data}.")
    wanted = 1 if of_images else len(usual) or 1
    if any(len(sample.inputs) != wanted for sample, _ in samples):
        raise ValueError(f"This model takes {'a pair of texts' if wanted == 2 else 'one input'} for each sample.")
    return _rows(samples, of_images)


def items_in(data: Any, of_images: bool, input: Sequence[str]) -> Sequence[Any]:
    """Return the samples of anything but a table."""
    path = Path(data).expanduser() if isinstance(data, (str, os.PathLike)) else None
    if path is not None and not os.path.exists(path):
        raise FileNotFoundError(f"There is no file or folder {path}. In Python, give texts as a list.")
    if input:
        raise ValueError(f"--input names a column, and the data is not a table ({', '.join(NAMED_SUFFIXES)}).")
    if path is None:
        return list(data)
    if of_images:
        return images_under(path) if path.is_dir() else [path]
    if path.suffix.lower() != ".txt":
        raise ValueError(
            f"This model takes texts. Give a table ({', '.join(NAMED_SUFFIXES)}), or a .txt with one on each line."
        )
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def _from_table(
    path: Path, of_images: bool, input: Sequence[str], usual: Sequence[str]
) -> list[tuple[Sample, str | None]]:
    table, index = read_table(path), PhotoIndex(path.parent) if of_images else None
    columns = input_columns(table, path, index, input or (usual if set(usual) <= table.keys() else ()))
    return rows_of(table, path, columns, index, "test")


def _rows(samples: list[tuple[Sample, str | None]], of_images: bool) -> list[Row]:
    files = [one.inputs[0] for one, _ in samples if of_images and isinstance(one.inputs[0], (str, os.PathLike))]
    unreadable = [str(file) for file, is_readable in zip(files, are_readable(files), strict=True) if not is_readable]
    found, rows, bad = Found(), [], set(unreadable)
    for sample, fault in samples:
        fault = fault or ("unreadable" if of_images and str(sample.inputs[0]) in bad else None)
        found.add("", sample, fault)
        shown = dict(zip(("input", "input_2"), [sample.name] if of_images else sample.inputs, strict=False))
        rows.append(Row(shown, None if fault else sample.inputs))
    for note in found.notes():
        warnings.warn(f"No prediction for {note}", stacklevel=4)
    return rows
