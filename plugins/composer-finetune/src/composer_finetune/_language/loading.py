"""Batches of a user's chats, prompts and answers, or plain text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from composer_core import dist
from composer_core.iter_helpers import ensure_tuple
from composer_core.loader import BatchLoader
from composer_finetune._language.corpus import Corpus
from composer_finetune._language.reading import find_layout
from composer_finetune._language.tokenizing import Tokenizing

IGNORED = -100


def language_data(
    root: str | os.PathLike[str],
    *,
    split: str,
    batch_size: int,
    model: str,
    size: int | None = None,
    input: str | Sequence[str] = (),
    label: str | Sequence[str] = (),
    cache_dir: str | None = None,
) -> BatchLoader:
    """Return a split of chats, of prompts and answers, or of plain text, as padded batches for a language model.

    Only the assistant's turns have labels. The data is tokenized once, to disk, and may be larger than memory.

    Args:
        root: A table or a ``.txt`` file, or a folder of them.
        split: ``'train'``, ``'val'`` or ``'test'``. Without validation data, a tenth is held out, up to 100 samples.
        batch_size: The samples in a batch, per rank.
        model: The hub name or folder of the model, whose tokenizer and chat template are used.
        size: The most tokens of a sample. Defaults to the model's own limit, and to at most 1,024.
        input: The column of the chats, texts or prompts. Several are joined. Inferred if that is unambiguous.
        label: The column of the answers. Likewise.
        cache_dir: Where the tokens are kept. Defaults to ``assets/composer/tokens`` in Hugging Face's cache.
    """
    layout = find_layout(Path(root).expanduser(), ensure_tuple(input), ensure_tuple(label))
    tokenizing = Tokenizing(model, size)
    with dist.run_local_rank_zero_first():
        corpus = Corpus(layout, tokenizing, cache_dir).hold_out()
    if split not in corpus.splits:
        raise ValueError(f"{root} has no split {split!r}, only {', '.join(corpus.splits)}.")
    return TokenLoader(corpus, corpus.splits[split], tokenizing, batch_size, training=split == "train")


class TokenLoader(BatchLoader):
    """The samples of a corpus at ``rows``. Outside training they come in order of length, to save padding."""

    def __init__(self, corpus: Corpus, rows: Tensor, tokenizing: Tokenizing, batch_size: int, training: bool) -> None:
        super().__init__(len(rows), batch_size, shuffle=training)
        self._corpus, self._tokenizing = corpus, tokenizing
        self._rows = rows if training else rows[corpus.lengths[rows].argsort(stable=True)]

    def load(self, indices: Tensor, epoch: int, generator: torch.Generator) -> Any:
        samples = [self._corpus[row] for row in self._rows[indices].tolist()]
        if self._tokenizing.kind == "seq2seq":
            inputs, labels = [~one[one < 0] for one in samples], [one[one >= 0] for one in samples]
        else:
            inputs, labels = [one.maximum(~one) for one in samples], [one.where(one >= 0, IGNORED) for one in samples]
        batch = {
            "input_ids": pad_sequence(inputs, True, self._tokenizing.tokenizer.pad_token_id),
            "attention_mask": pad_sequence([torch.ones_like(one) for one in inputs], True),
            "labels": pad_sequence(labels, True, IGNORED),
        }
        return batch | self._masked(batch["input_ids"], generator) if self._tokenizing.kind == "masked" else batch

    def _masked(self, ids: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        from transformers import DataCollatorForLanguageModeling

        seed = int(torch.randint(1, 2**31, (), generator=generator))
        masked = DataCollatorForLanguageModeling(self._tokenizing.tokenizer, seed=seed)(list(ids))
        return {key: masked[key] for key in ("input_ids", "labels")}

    def fingerprint(self) -> str:
        """Return a digest of the files and the tokenizer, by which a resumed run knows its data."""
        return self._corpus.digest
