"""Trying packing out on two short samples, since no list of architectures would stay true."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from composer_alg_sequence_packing._stack import Stack, refusal
from composer_core.batches import replace_field, select_rows, tensors_in
from composer_core.module_surgery import wrapped_forward

_TOKENS, _LEFT_OUT = 8, 3


def trial_batch(batch: Mapping[str, Any], ignore_index: int) -> Any:
    """Return the last tokens of the longest sample twice, the first time with some of them made padding."""
    mask = batch["attention_mask"]
    row = mask.count_nonzero(dim=1).argmax()
    columns = mask[row].nonzero().squeeze(1)[-_TOKENS:]
    columns = columns if len(columns) > 1 else mask.new_zeros(2, dtype=torch.long)
    trial = twice = select_rows(batch, row.repeat(2))
    for key in [key for key in twice if has_tokens(batch, key)]:
        trial = replace_field(trial, key, twice[key][:, columns])
    kept = max(len(columns) - _LEFT_OUT, 1)
    trial["attention_mask"].fill_(1)[0, kept:] = 0
    if has_tokens(batch, "labels"):
        trial["labels"][0, kept:] = ignore_index
    return trial


def has_tokens(batch: Mapping[str, Any], key: str) -> bool:
    """Whether a field has an entry for each position. Labels that are floats have one for each class."""
    field = batch.get(key)
    is_as_long = isinstance(field, Tensor) and field.shape[:2] == batch["attention_mask"].shape
    return is_as_long and not (key == "labels" and batch[key].is_floating_point())


def check(stacks: Sequence[Stack], run: Callable[[], Any], mask: Tensor) -> None:
    """Refuse a model unless ``run``, which returns the loss, gives the same when packed and no sample sees another."""
    padded_loss, padded = _watch(stacks, run, is_packed=False)
    try:
        packed_loss, packed = _watch(stacks, run, is_packed=True)
        _, poisoned = _watch(stacks, run, is_packed=True, poison=True)
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise refusal(f"the model failed on a packed batch ({error})") from error
    if not any(stack.pack for stack in stacks):
        raise refusal("the model is not given the batch's attention_mask, or it returns its inner states")
    for before, after, with_nan in zip(padded, packed, poisoned, strict=True):
        if before.shape[:2] == mask.shape and not (_close(before[mask], after[mask]) and with_nan[1].isfinite().all()):
            raise refusal("this model passes something from token to token outside of its attention")
    losses = zip(tensors_in(padded_loss), tensors_in(packed_loss), strict=True)
    if not all(_close(*(loss.to(padded[0].dtype) for loss in pair)) for pair in losses):
        raise refusal("this model's loss depends on its outputs at the padding")


def _watch(stacks: Sequence[Stack], run: Callable[[], Any], is_packed: bool, poison: bool = False) -> Any:
    """Return the loss, and each last block's output. To ``poison`` is to make the first sample NaN."""
    outputs: list[Tensor] = []

    def poisoned(forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(torch.cat([hidden[:1] * math.nan, hidden[1:]]), *args, **kwargs)

    def noted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs.append(next(tensors_in(output := forward(*args, **kwargs))))
        return output

    with contextlib.ExitStack() as undo:
        for stack in stacks:
            undo.enter_context(stack.packing(None) if is_packed else contextlib.nullcontext())
            undo.enter_context(wrapped_forward(stack.blocks[0], poisoned) if poison else contextlib.nullcontext())
            undo.enter_context(wrapped_forward(stack.blocks[-1], noted))
        return run(), outputs


def _close(one: Tensor, other: Tensor) -> bool:
    """A mean over no labels is NaN both ways."""
    one, other = one.nan_to_num(), other.nan_to_num()
    tolerance = 0.05 if one.dtype in (torch.bfloat16, torch.float16) else 1e-3
    return bool((one - other).float().norm() <= tolerance * one.float().norm() + 1e-6)
