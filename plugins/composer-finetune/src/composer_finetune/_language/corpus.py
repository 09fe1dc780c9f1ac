"""A data set's tokens, written to disk once and mapped into memory."""

from __future__ import annotations

import array
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from torch import Tensor

from composer_core.file_helpers import written_whole
from composer_finetune._finding import note
from composer_finetune._language.reading import Layout, Record
from composer_finetune._language.tokenizing import RefusedChatError, Tokenizing

_VERSION = 1  # of how tokens are made and stored. The files are a cache, so another version only makes them again
_SPLITS = ("train", "val", "test")
_SHARE, _MOST_HELD_OUT = 0.1, 100
_MOST_NAMED = 1000
_CUT_AWAY, _NOT_SHOWN = "whose answer lies beyond --size", "whose answer the chat template does not show"


class Corpus:
    """The samples of all splits.

    Attributes:
        digest: A digest of the files and the tokenizer.
        splits: The numbers of each split's samples.
        left_out: For each reason, how many rows were left out, and the names of the first.
        cut: How many samples lost a part of their tokens.
    """

    def __init__(self, layout: Layout, tokenizing: Tokenizing, cache_dir: str | None = None) -> None:
        if layout.form != "texts":
            tokenizing.use_template()
        _check_fit(layout, tokenizing)
        files = [(split, _digest(path, path.stat().st_ctime_ns), path.name) for split, path in layout.files]
        key = (_VERSION, files, layout.form, layout.input, layout.label, tokenizing.describe())
        self.digest = hashlib.sha256(ascii(key).encode()).hexdigest()
        parent = Path(cache_dir).expanduser() if cache_dir else huggingface_hub.cached_assets_path("composer", "tokens")
        folder = parent / self.digest[:32]
        if not all((folder / name).is_file() for name in ("tokens.bin", "index.bin", "notes.json")):
            _write(folder, layout, tokenizing)
        notes = json.loads((folder / "notes.json").read_bytes())
        self.left_out: dict[str, dict[str, Any]] = notes["left_out"]
        self.cut: int = notes["cut"]
        index = np.fromfile(folder / "index.bin", np.int64).reshape(-1, 5)
        if not len(index):
            raise ValueError(
                " Left out: ".join([f"{layout.files[0][1]} has no sample that can be used.", *self.notes()])
            )
        self._tokens = np.memmap(folder / "tokens.bin", np.int32, "r")
        self._starts, self.lengths, sides, *self._lots = torch.from_numpy(index).T
        self.splits = {name: rows for at, name in enumerate(_SPLITS) if len(rows := (sides == at).nonzero()[:, 0])}

    def __getitem__(self, number: int) -> Tensor:
        start = int(self._starts[number])
        return torch.from_numpy(self._tokens[start : start + int(self.lengths[number])].astype(np.int64))

    def hold_out(self) -> Corpus:
        """Make a validation split if there is none, by a lot that follows from the prompt, so copies stay together.

        Where most prompts are repeated, the lot follows from the whole sample.
        """
        if "val" not in self.splits and "train" in self.splits:
            rows = self.splits["train"]
            by_prompt, by_sample = (lots[rows] for lots in self._lots)
            own = by_prompt if 2 * len(by_prompt.unique()) > len(by_sample.unique()) else by_sample
            lots = own.unique()
            is_held = own <= lots[min(max(round(_SHARE * len(lots)), 1), _MOST_HELD_OUT) - 1]
            self.splits |= {"train": rows[~is_held], "val": rows[is_held]}
        if not len(self.splits.get("train", ())):
            cure = "Give more data or, for plain text, a smaller --size."
            raise ValueError(
                " Left out: ".join([f"There are too few samples to train and validate. {cure}", *self.notes()])
            )
        return self

    def notes(self) -> list[str]:
        """Return a line for each reason, with the count and the first names."""
        return [note(fault, one["names"], one["count"]) for fault, one in self.left_out.items()]


def _check_fit(layout: Layout, tokenizing: Tokenizing) -> None:
    if tokenizing.kind == "masked" and layout.form != "texts":
        raise ValueError("A masked language model learns from plain text, and writes no answers. Choose a causal one.")
    if tokenizing.kind == "seq2seq" and layout.form == "texts":
        raise ValueError("A sequence-to-sequence model needs prompts and answers. Name them with --input and --label.")


@functools.cache
def _digest(path: Path, changed_at: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def _write(folder: Path, layout: Layout, tokenizing: Tokenizing) -> None:
    """Write the tokens, each sample's start, length, split and lots, and last the notes. Any process may do so."""
    index, notes, start = array.array("q"), {"left_out": {}, "cut": 0}, 0
    with written_whole(folder / "tokens.bin", shared=True) as partial, partial.open("wb") as file:
        for record in layout.records():
            for tokens in _samples(record, tokenizing, bool(layout.input), notes):
                array.array("i", tokens).tofile(file)
                lots = _lot([one for one in tokens if one < 0] or tokens), _lot(tokens)
                index.extend((start, len(tokens), _SPLITS.index(record.split), *lots))
                start += len(tokens)
    for name, contents in {"index.bin": index.tobytes(), "notes.json": json.dumps(notes).encode()}.items():
        with written_whole(folder / name, shared=True) as partial:
            partial.write_bytes(contents)


def _lot(tokens: list[int]) -> int:
    return int.from_bytes(hashlib.sha256(array.array("i", tokens)).digest()[:7], "big")


def _samples(record: Record, tokenizing: Tokenizing, is_row: bool, notes: dict[str, Any]) -> Iterator[list[int]]:
    fault = record.fault
    if fault is None and record.chat is None:
        yield from tokenizing.blocks(record.text, ends=is_row)
    elif fault is None and record.chat is not None:
        try:
            tokens, is_cut = tokenizing.chat(record.chat, record.first_answer)
        except RefusedChatError as error:
            fault = f"that the chat template refuses ({error})"
        else:
            fault = None if any(one >= 0 for one in tokens[1:]) else _CUT_AWAY if is_cut else _NOT_SHOWN
            notes["cut"] += is_cut and fault is None
            yield from [tokens] if fault is None else []
    if fault is not None:
        entry = notes["left_out"].setdefault(fault, {"count": 0, "names": []})
        entry["count"] += 1
        entry["names"] += [record.name] * (entry["count"] <= _MOST_NAMED)
