"""Which columns of a table are the input, and which the label."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from composer_finetune._tables import Table, is_number

_IDENTIFIER = re.compile(r"(.*[_ ])?(id|idx|index|uuid|guid)|unnamed: \d+|split|fold")
_LABEL = re.compile(
    r"(label|class|target|tag|intent|topic|genre|emotion|sentiment)(e?s)?|categor(y|ies)|y|score|rating"
)
_PAIRS = [("premise", "hypothesis"), ("text", "text_pair"), ("question", "sentence"), ("query", "passage")]
_NUMBERED = re.compile(r"(.+?)[_ ]?[12ab]")


def named(table: Table, wanted: Sequence[str], path: Path, option: str) -> list[str]:
    """Return the headings that the user meant, whatever their case."""
    by_lower = {heading.lower(): heading for heading in table}
    if missing := [name for name in wanted if name not in table and name.lower() not in by_lower]:
        raise ValueError(f"{path} has no column {missing[0]!r} for {option}. Its columns are {_listed(table)}.")
    return [name if name in table else by_lower[name.lower()] for name in wanted]


def text_columns(table: Table, labels: Sequence[str], path: Path) -> list[str]:
    """Return the one column of texts, or the two of a pair."""
    others = [name for name in informative(table) if name not in labels and not _LABEL.fullmatch(name.lower())]
    wordy = [name for name in others if not all(is_number(cell) for cell in table[name] if cell)]
    varied = [name for name in wordy if _is_text(table[name])]
    for found in (wordy, varied):
        if len(found) == 1 or (len(found) == 2 and _is_pair(*(name.lower() for name in found))):
            return found
    raise unclear("input", table, path)


def label_columns(table: Table, inputs: Sequence[str], path: Path) -> list[str]:
    """Return the one column of labels, or a column of 0 and 1 for each label."""
    others = [name for name in informative(table) if name not in inputs]
    for found in (others, [name for name in others if _LABEL.fullmatch(name.lower())]):
        if len(found) == 1:
            return found
    if others and all(set(table[name]) <= {"0", "1", "0.0", "1.0", ""} for name in others):
        return others
    if not others:
        raise ValueError(f"{path} has no column for --label. For a language model, pass --task language.")
    raise unclear("label", table, path)


def holds_classes(name: str, cells: list[str]) -> bool:
    """Whether a column is named as labels are, and repeats its values."""
    return bool(_LABEL.fullmatch(name.lower())) and len(set(cells)) <= len(cells) / 2


def informative(table: Table) -> list[str]:
    def identifies_rows(name: str) -> bool:
        return name.lower() in ("split", "fold") or len(set(table[name])) > 0.9 * len(table[name])

    return [name for name in table if not (_IDENTIFIER.fullmatch(name.lower()) and identifies_rows(name))]


def _is_text(cells: list[str]) -> bool:
    distinct = set(cells)
    return (
        len(distinct) > len(cells) / 4 and sum(" " in cell or len(cell) > 40 for cell in distinct) > len(distinct) / 2
    )


def _is_pair(first: str, second: str) -> bool:
    stems = [match[1] if (match := _NUMBERED.fullmatch(name)) else None for name in (first, second)]
    return (first, second) in _PAIRS or (stems[0] is not None and stems[0] == stems[1])


def unclear(role: str, table: Table, path: Path) -> ValueError:
    return ValueError(
        f"It is not clear which column of {path} is the {role}. Its columns are {_listed(table)}. Name them with "
        "--input and --label."
    )


def _listed(table: Table) -> str:
    return ", ".join(repr(name[:40]) for name in table)
