"""Cutting a training batch so that BatchNorm is left no piece that it cannot normalise."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from composer_core.basics import batches, dist
from composer_core.basics.reproducibility import seed_context
from composer_core.engine._microbatch import Microbatch
from composer_core.engine.state import State
from composer_core.engine.weights import eval_mode

_T = TypeVar("_T")


class Splitter:
    """Splits into pieces of one size, unless the last would be a lone sample that gives BatchNorm one value a channel.

    Whether it would depends on the shapes that reach the layers. So the first split batch is watched, and a batch of
    another shape is tried out.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._has_watched = False
        self._needs_two: dict[Any, bool] = {}

    def split(self, whole: Microbatch, size: int | None) -> list[Microbatch]:
        """Return the pieces of a training batch."""
        pieces = whole.split(size)
        if size is None or len(pieces) == 1 or pieces[-1]._rows() != 1 or not self._fails_alone(pieces[-1]):
            return pieces
        if size == 1:
            raise ValueError(
                "The model's BatchNorm cannot train on microbatches of one sample. Raise device_train_microbatch_size, "
                "put those layers in eval mode, or use GroupNorm."
            )
        if whole._spec.split_batch is batches.split_batch:
            return pieces[:-2] + whole.select(slice(-size - 1, None)).split(size - 1 if size > 2 else None)
        sizes = itertools.chain(range(size - 1, 1, -1), itertools.count(size + 1))
        return whole.split(next(one for one in sizes if (whole._rows() or 0) % one != 1))

    def run(self, pieces: list[Microbatch], passes: Callable[..., _T], *arguments: Any) -> _T:
        """Return ``passes(pieces, *arguments)``, and learn from the first batch that has several pieces."""
        if self._has_watched or len(pieces) == 1:
            return passes(pieces, *arguments)
        self._has_watched = True
        with self._watching(pieces[0], self._norms()):
            return passes(pieces, *arguments)

    def _norms(self) -> list[nn.Module]:
        shared = nn.SyncBatchNorm if dist.get_world_size() > 1 else ()
        norms = (one for one in self._state.model.modules() if isinstance(one, _BatchNorm))
        return [one for one in norms if (one.training or not one.track_running_stats) and not isinstance(one, shared)]

    def _fails_alone(self, lone: Microbatch) -> bool:
        state, shape = self._state, _shape_of(lone)
        if not (norms := self._norms()):
            return False
        if shape not in self._needs_two:
            is_flat = any(isinstance(one, (nn.BatchNorm1d, nn.LazyBatchNorm1d)) for one in norms)
            if is_flat and not any(isinstance(one, nn.Conv1d) for one in state.model.modules()):
                return True
            if state.parallelism.lockstep:  # a trial would wait for the other ranks
                return True
            self._try_out(lone, norms)
        return self._needs_two.get(shape, False)

    def _try_out(self, lone: Microbatch, norms: list[nn.Module]) -> None:
        state, transform = self._state, lone._spec.microbatch_transforms
        with self._watching(lone, norms), seed_context(), eval_mode(state.model), torch.no_grad():
            batch = batches.map_tensors(torch.Tensor.clone, lone.batch)
            with state.device.precision_context(state.precision), contextlib.suppress(Exception):
                state.model(batch if transform is None else transform(batch))  # the real pass reports any error

    @contextlib.contextmanager
    def _watching(self, piece: Microbatch, norms: list[nn.Module]) -> Iterator[None]:
        shape, rows = _shape_of(piece), piece._rows() or 0

        def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if inputs and not torch.compiler.is_compiling():
                has_one_value = inputs[0].shape[2:].numel() == 1 and len(inputs[0]) <= rows
                self._needs_two[shape] = self._needs_two.get(shape, False) or has_one_value

        with contextlib.ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(note))
            yield


def _shape_of(piece: Microbatch) -> tuple[Any, ...]:
    return tuple(tensor.shape[2:] for tensor in batches.tensors_in(piece.batch) if not tensor.is_nested)
