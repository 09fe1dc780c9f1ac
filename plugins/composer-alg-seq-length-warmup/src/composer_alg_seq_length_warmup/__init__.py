"""Sequence length warm-up (Li et al., 2022): train on short sequences first."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import map_tensors, tensors_in
from composer_core.event import Event
from composer_core.hookspecs import hookimpl
from composer_core.logger import Logger, LogsChanges
from composer_core.stages import Microbatch
from composer_core.state import State

__all__ = ["SeqLengthWarmup", "set_batch_sequence_length"]

_Batch = TypeVar("_Batch")


def set_batch_sequence_length(
    batch: _Batch, curr_seq_len: int, truncate: bool = True, preserve_end_of_sequence: bool = False
) -> _Batch:
    """Return a copy of ``batch`` whose sequences are at most ``curr_seq_len`` long.

    Args:
        batch: Any container. Its sequences are the tensors ``(N, L, ...)`` as long as ``input_ids``, or else as its
            first tensor.
        curr_seq_len: The length to cut to.
        truncate: Drop what is beyond that length. Otherwise the sequences are joined and cut into more, shorter ones.
        preserve_end_of_sequence: End each truncated sequence with its own last token, found by ``attention_mask``.
    """
    _check_mode(truncate, preserve_end_of_sequence)
    _check_lengths(curr_seq_len=curr_seq_len)
    tokens = _tokens(batch)
    length = tokens.shape[1]
    if length <= curr_seq_len:
        return batch
    ends = _ends(batch, tokens, curr_seq_len) if preserve_end_of_sequence else None

    def shorten(tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or tensor.shape[1] != length:
            if not truncate and tensor.shape[:1] == tokens.shape[:1]:
                raise ValueError(
                    f"truncate=False makes new rows, to which a field of shape {tuple(tensor.shape)} with one value "
                    "for each sequence would not belong. Pass truncate=True."
                )
            return tensor
        return _truncate(tensor, curr_seq_len, ends) if truncate else _fold(tensor, curr_seq_len)

    return map_tensors(shorten, batch)


class SeqLengthWarmup(LogsChanges, Algorithm):
    """Grows the training sequences linearly from ``min_seq_length`` to ``max_seq_length``.

    Args:
        duration: The fraction of the run over which they grow.
        min_seq_length: The first length.
        max_seq_length: The last length. Set it to the data's own.
        step_size: The length grows by multiples of this.
        truncate: Drop what is beyond the length. Otherwise the sequences are joined and cut into more, shorter ones.
        preserve_end_of_sequence: End each truncated sequence with its own last token, found by ``attention_mask``.
    """

    events = (Event.FIT_START, Event.AFTER_DATALOADER)
    phase = Phase.RESIZE
    search_space = {"duration": Range(0.05, 0.5)}

    def __init__(
        self,
        duration: float = 0.3,
        min_seq_length: int = 8,
        max_seq_length: int = 1024,
        step_size: int = 8,
        truncate: bool = True,
        preserve_end_of_sequence: bool = False,
    ) -> None:
        _check_mode(truncate, preserve_end_of_sequence)
        _check_lengths(min_seq_length=min_seq_length, max_seq_length=max_seq_length, step_size=step_size)
        if not 0 <= duration <= 1:
            raise ValueError(f"duration must be a fraction of the run, between 0 and 1, not {duration}.")
        if min_seq_length > max_seq_length:
            raise ValueError(f"min_seq_length, {min_seq_length}, must not exceed max_seq_length, {max_seq_length}.")
        self.duration, self.min_seq_length, self.max_seq_length = duration, min_seq_length, max_seq_length
        self.step_size, self.truncate, self.preserve_end_of_sequence = step_size, truncate, preserve_end_of_sequence
        self._has_warned = False

    @classmethod
    def applies_to(cls, model: torch.nn.Module, batch: Any) -> bool:
        """Whether the batch holds sequences of tokens, of a length that the default schedule covers."""
        try:
            tokens = _tokens(batch)
        except ValueError:
            return False
        return not tokens.is_floating_point() and 8 < tokens.shape[1] <= 1024

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Shorten the batch to the length that the schedule gives."""
        if event is Event.FIT_START:
            state.resolve("1dur")  # refuses a run whose progress cannot be told at each batch
            return
        length = self._length(state.elapsed("dur"))
        state.batch = set_batch_sequence_length(state.batch, length, self.truncate, self.preserve_end_of_sequence)
        self.log_changes(state, logger, "seq_length_warmup", curr_seq_len=length, curr_bs=len(_tokens(state.batch)))

    @hookimpl
    def shape_batch(
        self, state: State, microbatch: Microbatch, proceed: Callable[[Microbatch], Microbatch]
    ) -> Microbatch:
        """Look at the batch while it is still on the host, and warn once if the cut will leave nothing to learn."""
        loaded = proceed(microbatch)
        if self.truncate and not self._has_warned:
            length = self._length(state.elapsed("dur"))
            if fault := _what_is_left(loaded.batch, length, state.model.ignore_index):
                self._has_warned = True
                warnings.warn(
                    f"SeqLengthWarmup keeps the first {length} tokens, which in batch {int(state.timestamp.batch)} "
                    f"leaves {fault}.",
                    stacklevel=1,
                )
        return loaded

    def _length(self, progress: float) -> int:
        if progress >= self.duration:
            return self.max_seq_length
        steps = (self.max_seq_length - self.min_seq_length) / self.step_size * progress / self.duration
        return self.min_seq_length + int(steps + 1e-9) * self.step_size


def _named(batch: Any, name: str) -> Any:
    return batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)


def _tokens(batch: Any) -> Tensor:
    tokens = _named(batch, "input_ids")
    tokens = next(tensors_in(batch), None) if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.ndim not in (2, 3):
        found = tuple(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise ValueError(f"SeqLengthWarmup needs sequences (N, L) in 'input_ids' or the first field, not {found}.")
    if getattr(_named(batch, "attention_mask"), "ndim", 2) != 2:
        raise ValueError("SeqLengthWarmup needs an attention_mask of shape (N, L). Build larger masks in the model.")
    return tokens


def _what_is_left(batch: Any, length: int, ignore_index: int) -> str | None:
    """Return what is wrong with the first ``length`` tokens, and its cure, if they are padding or not scored."""
    mask = _named(batch, "attention_mask")
    labels = batch[1] if type(batch) in (tuple, list) and len(batch) == 2 else _named(batch, "labels")
    if _is_cut(mask, length) and (mask.any(1) & ~mask[:, :length].any(1)).any():
        return "rows of nothing but padding. Pad on the right, with the tokenizer's padding_side='right'"
    if _is_cut(labels, length) and labels.shape == _tokens(batch).shape[:2]:
        scored = labels != ignore_index
        if scored[:, length:].any() and not scored[:, 1:length].any():  # a causal model does not score the first
            return "no scored label. Raise min_seq_length beyond the prompts, or leave the method out"
    return None


def _is_cut(field: Any, length: int) -> bool:
    return isinstance(field, Tensor) and field.is_cpu and field.ndim == 2 and field.shape[1] > length


def _ends(batch: Any, tokens: Tensor, length: int) -> Tensor:
    """Return the place of the token that ends each row once it is cut to ``length``. Shorter rows keep theirs."""
    mask = _named(batch, "attention_mask")
    places = torch.arange(tokens.shape[1], device=tokens.device).expand(len(tokens), -1)
    return (places if mask is None else places * (mask != 0)).amax(1).clamp(min=length - 1)


def _truncate(sequences: Tensor, length: int, ends: Tensor | None) -> Tensor:
    if ends is None:
        return sequences[:, :length].contiguous()  # models flatten their labels with view()
    last = sequences.take_along_dim(ends.view(-1, *[1] * (sequences.ndim - 1)), dim=1)
    return torch.cat([sequences[:, : length - 1], last], dim=1)


def _fold(sequences: Tensor, length: int) -> Tensor:
    stream = sequences.flatten(0, 1)
    return stream[: len(stream) // length * length].unflatten(0, (-1, length))


def _check_mode(truncate: bool, preserve_end_of_sequence: bool) -> None:
    if preserve_end_of_sequence and not truncate:
        raise ValueError("preserve_end_of_sequence needs truncate=True: without it no sequence loses its end.")


def _check_lengths(**lengths: int) -> None:
    for name, length in lengths.items():
        if not isinstance(length, int) or length < 1:
            raise ValueError(f"{name} must be a whole number from 1 on, not {length}.")
