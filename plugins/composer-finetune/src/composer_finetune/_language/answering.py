"""Finding the prompts to answer, and generating their answers."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from composer_finetune import _columns
from composer_finetune._language.reading import chat_of, prompt_columns
from composer_finetune._language.tokenizing import Tokenizing
from composer_finetune._sources.from_transformers import quiet
from composer_finetune._tables import NAMED_SUFFIXES, read_table
from composer_finetune._unlabelled import items_in

_AT_ONCE = 16
_BEGINNING = 32  # the tokens of a plain text that the model is given to continue


def prompts_in(
    data: Any, input: Sequence[str], usual: Sequence[str], tokenizing: Tokenizing, form: str
) -> list[tuple[str, list[int]]]:
    """Return each prompt as it is shown, and its tokens. A chat's last answer, if it has one, is asked for again."""
    if tokenizing.kind == "masked":
        raise ValueError("A masked language model writes no text. Export it, or fine-tune it further on labelled data.")
    prompts = []
    for cells in _cells(data, input, usual):
        chat = chat_of(cells)
        while chat and chat[-1]["role"] == "assistant":
            chat.pop()
        shown = chat[-1]["content"] if chat else ""
        plain = form == "texts" and shown
        prompts.append(
            (shown, tokenizing.tokenizer(shown)["input_ids"] if plain else shown and tokenizing.prompt(chat))
        )
    if not prompts:
        raise ValueError(f"There is nothing to predict in {data}.")
    if empty := [str(at) for at, (_, tokens) in enumerate(prompts, start=1) if not tokens]:
        warnings.warn(f"No prediction for {len(empty)} empty prompts, the first being number {empty[0]}.", stacklevel=3)
    return [(shown, tokens or []) for shown, tokens in prompts]


def _cells(data: Any, input: Sequence[str], usual: Sequence[str]) -> list[dict[str, str]]:
    path = Path(data).expanduser() if isinstance(data, (str, os.PathLike)) else None
    if path is None or not os.path.isfile(path) or path.suffix.lower() not in NAMED_SUFFIXES:
        return [{"": one if isinstance(one, str) else json.dumps(one)} for one in items_in(data, False, input)]
    table = read_table(path, verbatim=True)
    columns = input or (usual if usual and set(usual) <= table.keys() else prompt_columns(table, path))
    names = _columns.named(table, columns, path, "--input")
    return [dict(zip(names, row, strict=True)) for row in zip(*map(table.__getitem__, names), strict=True)]


def last_answer(sample: Tensor, form: str) -> tuple[list[int], list[int]]:
    """Return the tokens before a sample's last answer, and those of the answer."""
    ids, scored = sample.maximum(~sample).tolist(), (sample >= 0).tolist()
    if form == "texts":
        return ids[: (start := min(_BEGINNING, len(ids) // 2))], ids[start:]
    end = max(at for at, is_scored in enumerate(scored) if is_scored) + 1
    start = max((at + 1 for at in range(end) if not scored[at]), default=1)
    return ids[:start], ids[start:end]


@torch.no_grad()
def generate(network: Any, tokenizing: Tokenizing, prompts: list[list[int]], most: int) -> list[str]:
    """Return the greedy answers. Prompts of like length share a batch."""
    is_causal, tokenizer = tokenizing.kind == "causal", tokenizing.tokenizer
    room = tokenizing.positions - min(most, tokenizing.positions // 2) if is_causal else tokenizing.size
    kept, end = (slice(-room, None), "last") if is_causal else (slice(room), "first")  # an encoder's, as in training
    if too_long := sum(len(prompt) > room for prompt in prompts):
        warnings.warn(f"{too_long} prompts are too long, and keep their {end} {room} tokens.", stacklevel=4)
    order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))
    texts: dict[int, str] = {}
    for rows in (order[first : first + _AT_ONCE] for first in range(0, len(order), _AT_ONCE)):
        side = "left" if is_causal else "right"
        with quiet():
            batch = tokenizer.pad(
                {"input_ids": [prompts[at][kept] for at in rows]}, padding_side=side, return_tensors="pt"
            )
            width = batch["input_ids"].shape[1] if is_causal else 1
            limits = {"max_new_tokens": min(most, tokenizing.positions - width), "pad_token_id": tokenizer.pad_token_id}
            outputs = network.generate(**batch.to(network.device), do_sample=False, num_beams=1, **limits)
        texts |= dict(zip(rows, tokenizer.batch_decode(outputs[:, width:], skip_special_tokens=True), strict=True))
    return [texts[at].strip() for at in range(len(prompts))]
