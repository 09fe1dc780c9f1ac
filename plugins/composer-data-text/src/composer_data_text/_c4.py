"""C4, streamed from its files."""

from __future__ import annotations

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from composer_core import dist
from composer_core.reproducibility import derive_seed
from composer_data_text._files import Root, each_once, existing, is_training, not_all_empty, warn
from composer_data_text._tokens import (
    IGNORED,
    Batch,
    Masking,
    as_batch,
    check_length,
    encode_documents,
    load_tokenizer,
    masking_for,
)

_LAYOUT = 'a folder of files like c4-train.00000-of-01024.json.gz and c4-validation.*.json.gz, with {"text": ...} lines'
_DOCUMENTS_AT_ONCE = 64
_STATE_VERSION = 1


def c4(
    root: Root,
    *,
    split: str,
    batch_size: int,
    tokenizer: Any,
    max_seq_len: int = 1024,
    mlm_probability: float | None = None,
    seed: int = 0,
) -> DocumentStream:
    """Return a stream of C4's documents, joined and cut into blocks. It has no length, so give the run one in batches.

    Args:
        root: The folder with the files, or the one above it that has ``en``.
        split: ``'train'``, or ``'test'`` for C4's validation files.
        batch_size: Blocks per batch and rank.
        tokenizer: A transformers tokenizer, its name or its folder.
        max_seq_len: Tokens per block.
        mlm_probability: The fraction of tokens to mask, for a model like BERT. By default the model is causal.
        seed: Decides the order of the training files in each epoch, and the masks.
    """
    training, folder = is_training(split), existing(root, _LAYOUT)
    check_length(max_seq_len)
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    folder = folder / "en" if (folder / "en").is_dir() else folder
    stem = "c4-train" if training else "c4-validation"
    files = sorted(p for p in folder.glob(f"{stem}*") if p.name.lower().endswith((".json", ".jsonl", ".gz")))
    if not files:
        raise FileNotFoundError(f"{folder} has no {stem} file. Set root to {_LAYOUT}.")
    tokenizer = load_tokenizer(tokenizer)
    masking = masking_for(tokenizer, mlm_probability)
    return DocumentStream(files, tokenizer, (batch_size, max_seq_len), training, masking, seed)


def _one_form_each(files: list[Path]) -> list[Path]:
    """``gunzip -k`` leaves a file there twice. Take the packed one, since the other may be half written."""
    forms = {
        re.sub(r"(\.jsonl?)?(\.gz)?$", "", path.name, flags=re.IGNORECASE): path for path in sorted(files, key=_rank)
    }
    return each_once(sorted(forms.values()))


def _rank(path: Path) -> tuple[bool, bool]:
    return path.stat().st_size > 0, path.suffix.lower() == ".gz"


class DocumentStream:
    """Batches from files of JSON lines. Each rank takes every n-th line, and saves its place and unused tokens."""

    def __init__(
        self,
        files: list[Path],
        tokenizer: Any,
        shape: tuple[int, int],
        shuffle: bool,
        masking: Masking | None,
        seed: int,
    ) -> None:
        self.tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self.batch_size, self._length = shape
        self._every_form, self._files = files, not_all_empty(_one_form_each(files))
        self._shuffle, self._masking, self._seed = shuffle, masking, seed
        self._epoch = 0
        self._place = self._start()
        self._is_restored = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, on which the order of the training files depends."""
        self._epoch = epoch if self._shuffle else 0

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's place in the stream."""
        return {**self._place, "tokens": list(self._place["tokens"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next pass carry on from a saved place, if it is of the same epoch."""
        if state.get("files") == len(self._every_form) != len(self._files):
            warn(f"The checkpoint's run read some files in {self._files[0].parent} in two forms, and goes on doing so.")
            self._files = self._every_form
        if state.get("version") != _STATE_VERSION or state["files"] != len(self._files):
            raise ValueError(
                f"The checkpoint's place in the stream does not fit the {len(self._files)} files in "
                f"{self._files[0].parent}. Resume with the same files, or load only the weights."
            )
        self._place, self._is_restored = {**state, "tokens": list(state["tokens"])}, True

    def __iter__(self) -> Iterator[Batch]:
        if not (self._is_restored and self._place["epoch"] == self._epoch):
            self._place = self._start()
        self._is_restored = False
        return self._batches(self._place)

    def _start(self) -> dict[str, Any]:
        fixed = {"version": _STATE_VERSION, "files": len(self._files), "epoch": self._epoch}
        return {**fixed, "file": 0, "line": 0, "batches": 0, "tokens": []}

    def _batches(self, place: dict[str, Any]) -> Iterator[Batch]:
        size, tokens, documents = self.batch_size * self._length, place["tokens"], self._documents(place)
        while True:
            while len(tokens) < size and (texts := list(itertools.islice(documents, _DOCUMENTS_AT_ONCE))):
                tokens.extend(itertools.chain.from_iterable(encode_documents(self.tokenizer, texts)))
            if len(tokens) < 2:  # nothing is left to predict
                return
            taken, tokens[:size] = tokens[:size], []
            blocks = torch.tensor(taken + [IGNORED] * (-len(taken) % self._length)).view(-1, self._length)
            place["batches"] += 1
            seed = derive_seed(self._seed, place["epoch"], place["batches"], dist.get_global_rank())
            yield as_batch(blocks, self._masking, [torch.Generator().manual_seed(seed)])

    def _documents(self, place: dict[str, Any]) -> Iterator[str]:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, place["epoch"]))
        count, rank, ranks = len(self._files), dist.get_global_rank(), dist.get_world_size()
        order = torch.randperm(count, generator=generator).tolist() if self._shuffle else list(range(count))
        for index in order[place["file"] :]:
            path = self._files[index]
            try:
                with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as lines:
                    for line in itertools.islice(lines, place["line"], None):
                        place["line"] += 1
                        if (place["line"] - 1) % ranks == rank and line.strip():
                            yield _text_of(line)
            except (OSError, EOFError, ValueError, zlib.error) as error:
                raise ValueError(
                    f"{path} is damaged near line {place['line']} ({error}). Fetch it again. Expected {_LAYOUT}."
                ) from error
            place["file"], place["line"] = place["file"] + 1, 0


def _text_of(line: bytes) -> str:
    record = json.loads(line)
    if not isinstance(record, dict) or not isinstance(text := record.get("text"), str):
        raise ValueError("it has no text")
    return text
