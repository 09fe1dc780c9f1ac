"""The forward and backward passes that add up one update's gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from composer_core import dist
from composer_core.batches import map_tensors
from composer_core.data_spec import DataSpec
from composer_core.engine import Engine
from composer_core.model import ComposerModel
from composer_core.reproducibility import seed_context
from composer_core.trainer._losses import (
    Microbatch,
    Weight,
    loss_against_targets,
    named_losses,
    shares_of_update,
    shield_from_empty_loss,
    weighted,
)
from composer_core.trainer._metrics import MetricSet
from composer_core.weights import eval_mode


class Passes:
    """Runs microbatches through the model.

    Args:
        engine: The run.
        spec: The training data's description.
        forward: The model, or its compiled form.
        optimizer_of_loss: The optimizer that each named loss trains. If empty, the total trains them all.
    """

    def __init__(
        self, engine: Engine, spec: DataSpec, forward: Callable[[Any], Any], optimizer_of_loss: Mapping[str, Optimizer]
    ) -> None:
        self._engine, self._state, self._spec, self._forward = engine, engine.state, spec, forward
        self._optimizer_of_loss = optimizer_of_loss
        self._parallelism = engine.state.parallelism
        self._ranks = dist.get_world_size()
        self.metrics = MetricSet(engine.state, is_train=True)
        self._score = engine.timed("train_metrics", "metrics", self._update_metrics)

    def shares(self, microbatches: Sequence[Microbatch]) -> Sequence[Weight | None]:
        """Return each microbatch's share of the update. A lone one has none, and is never rescaled."""
        if len(microbatches) == 1 and self._ranks == 1:
            return (None,)
        return shares_of_update(self._state, microbatches, self._spec)

    def run(
        self, microbatches: Sequence[Microbatch], shares: Sequence[Weight | None], scale: float, watched: bool
    ) -> dict[str, Tensor]:
        """Add the gradients of the losses times ``scale``, and return this rank's part of the losses by name."""
        state = self._state
        sums: dict[str, Tensor] = {}
        for index, (batch, state.targets, is_filler) in enumerate(microbatches):
            transform, share = self._spec.microbatch_transforms, shares[index]
            state.batch = batch if transform is None else transform(batch)
            on = self._engine.on if watched and not is_filler else self._engine.on_algorithms
            with self._parallelism.exchange(is_last=index == len(microbatches) - 1):
                state.loss = self._parallelism.forward(lambda on=on: self._forward_and_loss(on))  # type: ignore[misc]
                on.before_backward()
                losses = named_losses(state.loss)
                if share is not None:
                    shield_from_empty_loss(state.outputs, share)
                    losses = {name: weighted(loss, share) for name, loss in losses.items()}
                self._backward(losses, scale * self._ranks)  # the exchange takes the ranks' mean
                on.after_backward()
            if self.metrics.metrics and on is self._engine.on:
                self._score()
            for name, loss in losses.items():
                sums[name] = sums[name] + loss.detach() if name in sums else loss.detach()
        return sums

    def _forward_and_loss(self, on: Any) -> Any:
        state = self._state
        on.before_forward()
        with state.device.precision_context(state.precision):
            state.outputs = self._forward(state.batch)
            on.after_forward()
            on.before_loss()
            if state.targets is None:
                state.loss = state.model.loss(state.outputs, state.batch)
            else:
                state.loss = loss_against_targets(state, state.targets, self._spec)
        on.after_loss()
        return state.loss

    def _backward(self, losses: dict[str, Tensor], factor: float) -> None:
        if not self._optimizer_of_loss:
            (losses["total"] if factor == 1 else losses["total"] * factor).backward()
            return
        if missing := self._optimizer_of_loss.keys() - losses.keys():
            raise ValueError(
                f"The optimizers are named {list(self._optimizer_of_loss)}, so loss() must return a dict with those "
                f"keys. It lacks {sorted(missing)}."
            )
        last = list(self._optimizer_of_loss)[-1]
        for name, optimizer in self._optimizer_of_loss.items():
            if trained := [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]:
                (losses[name] * factor).backward(inputs=trained, retain_graph=name != last)

    @torch.no_grad()
    def _update_metrics(self) -> None:
        state, outputs = self._state, map_tensors(Tensor.detach, self._state.outputs)
        if type(state.model).eval_forward is not ComposerModel.eval_forward:
            # It may run the model again, which must leave no trace.
            with seed_context(), eval_mode(state.model), state.device.precision_context(state.precision):
                outputs = state.model.eval_forward(state.batch, outputs)
        self.metrics.update(state.batch, outputs)
