"""Reading a table as columns of text, alike in every format, and writing one whose text stays text."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas
from pyarrow import parquet

Table = dict[str, list[str]]
_DELIMITED = (".csv", ".tsv", ".tab")
SUFFIXES = (*_DELIMITED, ".jsonl", ".ndjson", ".parquet", ".xlsx")
NAMED_SUFFIXES = (*SUFFIXES, ".json")  # in a folder, a .json is usually about the data
READ_WHOLE, _ROWS_AT_ONCE = 2**26, 4096  # bytes, and rows of a larger file
_SAVED_AS = ["utf_8", "utf_16", "cp1252"]  # by spreadsheets
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\r?\n')
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def read_table(path: Path, verbatim: bool = False) -> Table:
    """Return each column's cells by its heading. A list is JSON, and a missing value is empty.

    ``verbatim`` is for text that a model learns to write: indentation and commas stay, and any other value is JSON.
    """
    with _explained(path):
        frame = _frame(path, verbatim)
    return _as_table(frame, path, verbatim)


def read_in_parts(path: Path) -> Iterator[Table]:
    """Yield verbatim rows some at a time, so that a table may be larger than memory. A large text file is UTF-8."""
    suffix = path.suffix.lower()
    if path.stat().st_size <= READ_WHOLE or suffix in (".xlsx", ".json"):
        yield read_table(path, verbatim=True)
        return
    with _explained(path), path.open(encoding="utf-8-sig") as file:
        if suffix == ".parquet":
            batches = parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE)
            frames = (batch.to_pandas(types_mapper=pandas.ArrowDtype) for batch in batches)
        elif suffix in _DELIMITED:
            options = {"dtype": str, "keep_default_na": False, "chunksize": _ROWS_AT_ONCE}
            frames = pandas.read_csv(file, sep=_usual(suffix), **options)
        else:
            lines = filter(str.strip, file)
            frames = (_records([first, *itertools.islice(lines, _ROWS_AT_ONCE - 1)]) for first in lines)
        yield from (_as_table(frame, path, verbatim=True) for frame in frames)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read as a table: {str(error).strip()}") from error


def _usual(suffix: str) -> str:
    return "," if suffix == ".csv" else "\t"


def _as_table(frame: Any, path: Path, verbatim: bool) -> Table:
    headings = [_text(heading) for heading in frame.columns]
    convert = _verbatim if verbatim else _text
    columns = [[convert(cell) for cell in frame.iloc[:, at].tolist()] for at in range(len(headings))]
    end = max((row + 1 for cells in columns for row, cell in enumerate(cells) if cell), default=0)
    if not end:
        raise ValueError(f"{path} has no rows. It needs a line of headings, and then a row for each sample.")
    named = list(zip(headings, columns, strict=True))
    if any(name.startswith("Unnamed: ") and any(cells) for name, cells in named[1:]):  # the first may be pandas' index
        raise ValueError(
            f"A column of {path} has no heading. Remove any title, so that the first row has the headings."
        )
    return {name: cells[:end] for name, cells in named if any(cells) or not name.startswith("Unnamed: ")}


def _frame(path: Path, verbatim: bool) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return pandas.read_parquet(path, dtype_backend="pyarrow")
    if suffix == ".xlsx":
        return pandas.read_excel(path, dtype=object, keep_default_na=False)
    if suffix == ".json":
        rows = json.loads(read_text(path), strict=False)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError("it must be a list of objects, one for each sample.")
        return pandas.DataFrame(rows, dtype=object)
    if suffix not in SUFFIXES:
        raise ValueError(f"its name must end in one of {', '.join(NAMED_SUFFIXES)}.")
    text = read_text(path)
    return _delimited(text, _usual(suffix), verbatim) if suffix in _DELIMITED else _records(text.split("\n"))


def _records(lines: Iterable[str]) -> Any:
    """Keep each value as it is written: ``read_json`` takes some for dates, by options that differ between versions."""
    rows = []
    for line in filter(str.strip, lines):
        try:
            rows.append(dict(**json.loads(line, strict=False)))
        except (ValueError, TypeError):
            raise ValueError(f"each line must be one JSON object, and {line.strip()[:60]!r} is not.") from None
    return pandas.DataFrame(rows, dtype=object)


def read_text(path: Path) -> str:
    """Return a file's text with line feeds."""
    if (match := charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_SAVED_AS, threshold=1).best()) is None:
        raise ValueError(f"The encoding of {path.name} is unknown. Save it as UTF-8.")
    return str(match).lstrip("\ufeff\r\n").replace("\r\n", "\n").replace("\r", "\n")


def _delimited(text: str, usual: str, verbatim: bool) -> Any:
    declared = _SEPARATOR_LINE.match(text)
    text = text[declared.end() :] if declared else text
    headings = re.sub(r'"[^"]*"', "", text.partition("\n")[0])
    separator = declared[1] if declared else max([usual, ";", "\t", ","], key=headings.count)
    # A tab-separated file is as often written with no quoting at all, and then a quote is a letter like any other.
    is_raw = separator == "\t" and re.search(r'(^|\t)"(?!([^"]|"")*"(\t|$))', text, re.MULTILINE)
    options = {"dtype": str, "keep_default_na": False, "quoting": csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL}
    frame = pandas.read_csv(io.StringIO(text), sep=separator, **options)
    if not isinstance(frame.index, pandas.RangeIndex):
        raise ValueError(
            f"its rows have more fields than it has headings. Put quotes around a text with {separator!r}."
        )
    if separator == ";" and not verbatim:
        frame = frame.map(lambda cell: cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(str(cell)) else cell)
    return frame


def _text(cell: Any) -> str:
    if isinstance(cell, list):
        return json.dumps(
            [one if isinstance(one, dict) else _text(one) for one in cell], ensure_ascii=False, default=str
        )
    if not isinstance(cell, str):
        return "" if pandas.isna(cell) else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return unicodedata.normalize("NFC", cell.replace("\r\n", "\n").strip())


def _verbatim(cell: Any) -> str:
    if isinstance(cell, (list, dict, bool)):
        return json.dumps(cell, ensure_ascii=False, default=str)
    indentation = cell.removesuffix(cell.lstrip(" \t")) if isinstance(cell, str) and "\n" in cell.strip() else ""
    return indentation + _text(cell)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the rows under their keys. A text that a spreadsheet would run as a formula gets a ``'`` before it."""
    file = io.StringIO()
    writer = csv.writer(file)
    for cells in [list(rows[0]), *(row.values() for row in rows)]:
        texts = ["|".join(cell) if isinstance(cell, list) else "" if cell is None else str(cell) for cell in cells]
        writer.writerow(f"'{text}" if _FORMULA.match(text) and not is_number(text) else text for text in texts)
    return file.getvalue()
