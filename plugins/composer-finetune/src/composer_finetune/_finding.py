"""Finding the samples and their splits in what the user points at."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from composer_data_vision.files import class_folder_splits, images_under
from composer_finetune import _columns
from composer_finetune._photos import PhotoIndex, are_readable
from composer_finetune._tables import SUFFIXES, Table, read_table

_SPLITS = {"train": "train(ing)?", "val": "val(id(ation)?)?|dev|eval(uation)?", "test": "test(ing)?"}
_MOST_NAMED = 5
WITHOUT_SPLIT = "whose name has no train, val or test"


class Sample(NamedTuple):
    """An image's path, a text or a pair of texts, with its label as it was written and a name for messages."""

    inputs: tuple[str, ...]
    label: str
    name: str


@dataclass
class Found:
    """The labelled samples by split, the columns that they came from, and the names of those left out by reason."""

    splits: dict[str, list[Sample]] = field(default_factory=dict)
    input: list[str] = field(default_factory=list)
    label: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def add(self, split: str, sample: Sample, fault: str | None) -> None:
        if fault is None:
            self.splits.setdefault(split, []).append(sample)
        else:
            self.left_out.setdefault(fault, []).append(sample.name)

    def notes(self) -> list[str]:
        """Return a line for each reason, with the count and the first names."""
        return [note(fault, names, len(names)) for fault, names in self.left_out.items()]


def note(fault: str, names: Sequence[str], count: int) -> str:
    return f"{count} {fault}: {', '.join(names[:_MOST_NAMED])}{', ...' * (count > _MOST_NAMED)}"


def find_labelled(
    root: Path, of_images: bool, input: Sequence[str], label: Sequence[str], usual: Sequence[Sequence[str]] = ((), ())
) -> Found:
    """Return the samples of tables or of class folders. The ``usual`` columns are taken if they exist."""
    tables = _tables_at(root)
    index = PhotoIndex(root if root.is_dir() else root.parent) if of_images and tables else None
    if index is not None and root.is_dir() and not (input or label):
        tables = {path: table for path, table in tables.items() if len(table) > 1 and index.columns_of(table)}
    if tables:
        ordered = [(split, path, tables[path]) for split, path in by_split(list(tables))]
        usual_input, usual_label = (names if set(names) <= ordered[0][2].keys() else () for names in usual)
        found = _from_tables(ordered, index, input or usual_input, label or usual_label)
        if unread := sorted(path.name for path in tables.keys() - {path for _, path, _ in ordered}):
            found.left_out[WITHOUT_SPLIT] = unread
    elif of_images and not (input or label):
        found = _from_class_folders(root)
    else:
        kind = "--input and --label name columns" if of_images else "This model takes texts"
        raise ValueError(f"{kind}, and {root} has no table ({', '.join(SUFFIXES)}).")
    if of_images:
        _leave_out_unreadable(found)
    return found


def _tables_at(root: Path) -> dict[Path, Table]:
    return {path: read_table(path) for path in files_at(root)}


def files_at(root: Path, suffixes: Sequence[str] = SUFFIXES) -> list[Path]:
    """Return the file itself, or a folder's data files."""
    if not root.exists():
        raise FileNotFoundError(f"There is no file or folder {root}.")
    if root.is_file():
        return [root]
    paths = [path for path in sorted(root.iterdir()) if path.suffix.lower() in suffixes and path.is_file()]
    return [path for path in paths if not re.match(r"[.~]|.*submission.*\.(?!txt)\w+$", path.name.lower())]


def split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((split for split, pattern in _SPLITS.items() if any(re.fullmatch(pattern, w) for w in words)), None)


def row_splits(table: Table, split: str) -> list[str]:
    """Return each row's split: that of its cell in a column named so, or else the file's."""
    blank = [""] * len(next(iter(table.values())))
    return [split_named(cell) or split for cell in next((table[key] for key in table if key.lower() == "split"), blank)]


def by_split(paths: list[Path]) -> list[tuple[str, Path]]:
    """Return the files that are read, those for training first. Several of one split are its shards."""
    named = [(split, path) for path in paths if (split := split_named(path.stem))]
    if len(paths) == 1:
        return [("train", paths[0])]
    if not any(split == "train" for split, _ in named):
        names = ", ".join(path.name for path in paths)
        raise ValueError(
            f"It is not clear which of {names} to train on. Give that file, or name them train, val, test."
        )
    stems = [(split, path.stem) for split, path in named]
    if twice := next((stem for stem in stems if stems.count(stem) > 1), None):
        raise ValueError(f"There are several tables named {twice[1]}, in different formats. Keep one in the folder.")
    return sorted(named, key=lambda entry: entry[0] != "train")


def _from_tables(
    tables: list[tuple[str, Path, Table]], index: PhotoIndex | None, input: Sequence[str], label: Sequence[str]
) -> Found:
    _, first_path, first = tables[0]
    label = _columns.named(first, label, first_path, "--label")
    input = input_columns(first, first_path, index, input, label)
    found = Found(input=input, label=label or _columns.label_columns(first, input, first_path))
    for split, path, table in tables:
        has_labels = all(any(table.get(name, ())) for name in found.label)
        if split == "test" and not has_labels:
            found.left_out.setdefault("test table without labels", []).append(path.name)
            continue
        labels = _labels(table, _columns.named(table, found.label, path, "--label"))
        sides = row_splits(table, split)
        for (sample, fault), text, side in zip(rows_of(table, path, input, index, split), labels, sides, strict=True):
            found.add(side, sample._replace(label=text), fault or (None if text else "without a label"))
    return found


def input_columns(
    table: Table, path: Path, index: PhotoIndex | None, given: Sequence[str], label: Sequence[str] = ()
) -> list[str]:
    """Return the columns that were given, or else those that hold the texts or name the images."""
    if len(given) > (2 if index is None else 1):
        raise ValueError("--input takes one column of images, or one or two of texts.")
    if given:
        return _columns.named(table, given, path, "--input")
    if index is None:
        return _columns.text_columns(table, label, path)
    if columns := index.columns_of(table):
        return [max(columns, key=lambda name: len(table[name][0]))]  # a file's name rather than its number
    raise ValueError(
        f"This model takes images, and no column of {path} names one under {path.parent}. Its columns are "
        f"{', '.join(map(repr, table))}. Name them with --input and --label."
    )


def rows_of(
    table: Table, path: Path, input: Sequence[str], index: PhotoIndex | None, split: str = ""
) -> list[tuple[Sample, str | None]]:
    """Return each row without a label, and what is wrong with it."""
    columns, rows = [table[name] for name in _columns.named(table, input, path, "--input")], []
    for row, cells in enumerate(zip(*columns, strict=True), start=first_row(path)):
        sample, fault = Sample(cells, "", f"{path.name} row {row}"), None if any(cells) else "without an input"
        if index is not None and fault is None:
            file = index.find(cells[0], split)
            sample, fault = Sample((file or cells[0],), "", cells[0]), None if file else "whose image is missing"
        rows.append((sample, fault))
    return rows


def first_row(path: Path) -> int:
    """Return the number of a table's first sample, as an editor counts."""
    return 1 if path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".parquet") else 2


def _labels(table: Table, columns: list[str]) -> list[str]:
    if len(columns) == 1:
        return table[columns[0]]
    if odd := {cell for name in columns for cell in table[name]} - {"0", "1", "0.0", "1.0", ""}:
        raise ValueError(f"Each of several label columns holds 0 or 1, and one has {min(odd)!r}. Name only one column.")
    rows = zip(*(table[name] for name in columns), strict=True)
    chosen = (([name for name, cell in zip(columns, row, strict=True) if cell[:1] == "1"], any(row)) for row in rows)
    return [json.dumps(names, ensure_ascii=False) if is_filled else "" for names, is_filled in chosen]


def _from_class_folders(root: Path) -> Found:
    found = Found()
    for split, images in class_folder_splits(root).items():
        found.splits[split] = [Sample((path,), label, str(Path(path).relative_to(root))) for path, label in images]
    for folder in sorted(path for path in root.iterdir() if path.is_dir() and split_named(path.name) == "test"):
        if "test" not in found.splits and "train" in found.splits and (paths := images_under(folder)):
            found.left_out["test images without labels"] = [str(Path(path).relative_to(root)) for path in paths]
    return found


def _leave_out_unreadable(found: Found) -> None:
    splits, found.splits = found.splits, {}
    for split, samples in splits.items():
        for sample, is_readable in zip(samples, are_readable([one.inputs[0] for one in samples]), strict=True):
            found.add(split, sample, None if is_readable else "unreadable")
