"""Running a transformer on the real tokens of a padded batch alone."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_alg_sequence_packing._stack import Stack, stacks_of
from composer_alg_sequence_packing._trial import check, has_tokens, trial_batch
from composer_core.advice import Advice, Situation
from composer_core.algorithm import Algorithm
from composer_core.batches import copy_containers
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.module_surgery import NoEffectWarning
from composer_core.reproducibility import seed_context
from composer_core.state import State
from composer_core.weights import eval_mode

__all__ = ["SequencePacking", "packed_sequences"]

_tried: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextlib.contextmanager
def packed_sequences(model: nn.Module, batch: Mapping[str, Any]) -> Iterator[None]:
    """Have a transformers model skip the padding of ``batch``. Run ``model(**batch)`` and its backward pass inside.

    The first call on a model tries packing out, and raises ``ValueError`` if its samples would see each other.
    """
    stacks = stacks_of(model)
    if model not in _tried and _has_mask(batch):
        _try_out(model, stacks, batch, lambda trial: model(**trial).get("loss"))
        _tried.add(model)
    with _packing(model, stacks, batch):
        yield


class SequencePacking(Algorithm):
    """Runs the blocks and the output layer on a batch's real tokens as one row, with attention within each sample.

    It acts in training and evaluation, on batches that are dicts with an ``attention_mask``.
    """

    events = (
        *(Event.FIT_START, Event.EVAL_STANDALONE_START),
        *(Event.BEFORE_FORWARD, Event.AFTER_BACKWARD, Event.EVAL_BEFORE_FORWARD, Event.EVAL_AFTER_FORWARD),
    )
    conflicts = {"Alibi": "its bias would run across the samples", "NoOpModel": "there would be no model to run"}
    reads_from_device = "The number of real tokens decides the shapes."
    saves_time = True
    search_space = {}

    def __init__(self) -> None:
        self._stacks: list[Stack] = []
        self._undo, self._is_tried = contextlib.ExitStack(), False

    @classmethod
    def applies_to(cls, model: nn.Module, batch: Any) -> bool:
        """Whether the batch has padding, and the model passes the trial."""
        if not _has_padding(batch):
            return False
        try:
            _try_out(model, stacks_of(model), batch)
        except ValueError:
            return False
        return True

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Change the model for one pass at a time, so that everything else sees it as it was."""
        self._undo.close()
        if event in (Event.FIT_START, Event.EVAL_STANDALONE_START):
            self._stacks, self._is_tried = stacks_of(state.model), False
        elif event in (Event.BEFORE_FORWARD, Event.EVAL_BEFORE_FORWARD):
            self._begin_pass(state, is_training=event is Event.BEFORE_FORWARD)

    def _begin_pass(self, state: State, is_training: bool) -> None:
        if _has_mask(state.batch):
            if not self._is_tried:
                _try_out(state.model, self._stacks, state.batch)
            self._is_tried = True
            self._undo.enter_context(_packing(state.model, self._stacks, state.batch))
        elif is_training and not self._is_tried:
            message = "SequencePacking has no effect on batches that are not dicts with an attention_mask."
            warnings.warn(message, NoEffectWarning, stacklevel=1)


def _has_mask(batch: Any) -> bool:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return isinstance(mask, Tensor) and mask.ndim == 2


def _has_padding(batch: Any) -> bool:
    return _has_mask(batch) and not bool(batch["attention_mask"].all())


def _try_out(model: Any, stacks: list[Stack], batch: Any, loss_of: Any = None) -> None:
    def own_loss(trial: Any) -> Any:
        return model.loss(model(trial), trial)

    trial = trial_batch(batch, getattr(model, "ignore_index", -100))
    with torch.no_grad(), seed_context(0), eval_mode(model):
        check(stacks, lambda: (loss_of or own_loss)(copy_containers(trial)), trial["attention_mask"] != 0)


@contextlib.contextmanager
def _packing(model: nn.Module, stacks: list[Stack], batch: Any) -> Iterator[None]:
    """Padding that has a label is kept, and so is the position before it, from which a causal model predicts it."""
    scored = None
    if _has_mask(batch) and has_tokens(batch, "labels"):
        scored = batch["labels"] != getattr(model, "ignore_index", -100)
        scored[:, :-1] |= scored[:, 1:].clone()
    with contextlib.ExitStack() as undo:
        for stack in stacks:
            undo.enter_context(stack.packing(scored))
        yield


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the method for a language model whose batches have padding."""
    may_pack = situation.task == "language" and "algorithms.ModernTransformer" not in settings
    if not may_pack or not SequencePacking.applies_to(situation.model, situation.batch):
        return []
    padding = 1 - float(situation.batch["attention_mask"].float().mean())
    return [Advice(f"Skip the padding, which is {padding:.0%} of a batch.", {"algorithms.SequencePacking": {}})]
