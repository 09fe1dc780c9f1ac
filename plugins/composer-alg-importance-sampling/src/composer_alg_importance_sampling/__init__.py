"""Importance sampling from each sample's last error, which costs no extra forward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_core import dist
from composer_core.advice import Advice, Situation
from composer_core.algorithm import Algorithm, Range
from composer_core.batches import Key, tensors_in
from composer_core.event import Event
from composer_core.hookspecs import hookimpl
from composer_core.logger import Logger
from composer_core.stages import BatchPlan
from composer_core.state import State
from composer_core.targets import logits_of

__all__ = ["ImportanceSampling", "inclusion_probabilities"]

_UNSEEN = -1.0
_FEWEST_EPOCHS, _MOST_EPOCHS, _FEWEST_SAMPLES = 2.5, 10, 20_000
_ONE_SAMPLE_PER_ROW = "each row of the batch must stay one sample of the dataset"


def inclusion_probabilities(errors: Tensor, keep: float = 0.25, floor: float = 0.05) -> Tensor:
    """Return ``clamp(c * errors, floor, 1)``, with ``c`` such that the mean is ``keep``.

    >>> inclusion_probabilities(torch.tensor([0.0, 1.0, 2.0, 100.0]), keep=0.5, floor=0.1)
    tensor([0.1000, 0.3000, 0.6000, 1.0000])
    """
    _check_fractions(keep, floor)
    errors = errors.nan_to_num(1.0).clamp_min(1e-9)
    low, high = errors.new_tensor(-30.0), errors.new_tensor(30.0)  # bounds on log c
    for _ in range(32):
        middle = (low + high) / 2
        too_many = (middle.exp() * errors).clamp(floor, 1).mean() >= keep
        low, high = torch.where(too_many, low, middle), torch.where(too_many, middle, high)
    return (high.exp() * errors).clamp(floor, 1)


def _check_fractions(keep: float, floor: float) -> None:
    if not 0 < floor <= keep <= 1:
        raise ValueError(f"Importance sampling needs 0 < floor <= keep <= 1, not floor={floor} and keep={keep}.")


def _check_labels(labels: Tensor) -> None:
    if labels.ndim == 1 and not labels.is_floating_point():
        return
    if labels.is_floating_point() and labels.ndim == 2 and labels.shape[1] > 1:
        mass = labels.sum(dim=1)
        if (labels >= 0).all() and (((mass - 1).abs() < 0.02) | (mass == 0)).all():
            return
    raise ValueError(
        "ImportanceSampling needs one of two or more classes for each sample: class indices (N,), or probabilities "
        "(N, C). Leave it out of binary, multi-label, regression and token tasks."
    )


class ImportanceSampling(Algorithm):
    """After the first epoch, fills each epoch with short rounds over the samples whose last error was large.

    A sample's error is ``|softmax(logits) - target|``, the size of the loss's gradient at the logits. An epoch keeps
    its number of batches, so durations and schedules mean what they did.

    Args:
        keep: The share of the dataset in each round.
        floor: The least probability of being in a round, so that no error stays stale for ever.
        correction: A sample's loss is weighted by ``probability ** -correction``. 1 is unbiased and 0 is no weighting.
        target_key: The batch's field with the class indices.
        max_error: While the mean error is above this, as it stays with noisy labels, all samples are equally likely.
    """

    events = (Event.FIT_START, Event.BATCH_START, Event.AFTER_LOSS)
    conflicts = {
        **dict.fromkeys(("MixUp", "CutMix", "SelectiveBackprop"), _ONE_SAMPLE_PER_ROW),
        "NoOpModel": "it chooses samples by the model's outputs, and there would be none",
    }
    reads_from_device = "The errors come to the host once a round, to choose the next round's samples."
    saves_time = True
    search_space = {"keep": Range(0.2, 0.6)}

    def __init__(
        self,
        keep: float = 0.25,
        floor: float = 0.05,
        correction: float = 0.5,
        target_key: Key = 1,
        *,
        max_error: float | None = None,
    ) -> None:
        _check_fractions(keep, floor)
        if max_error is not None and not max_error > 0:
            raise ValueError(f"max_error must be above 0, not {max_error}. An error is at most 1.42.")
        self.max_error = max_error
        if not 0 <= correction <= 1:
            raise ValueError(f"correction must be between 0 and 1, not {correction}.")
        self.keep, self.floor, self.correction, self.target_key = keep, floor, correction, target_key
        self._tables: dict[str, Tensor] = {}  # one value per sample: errors, fresh (this rank's), credit, weights
        self._round: list[int] = []
        self._round_start = (-1, 0)  # the epoch, and the samples before it in that epoch

    @classmethod
    def applies_to(cls, model: torch.nn.Module, batch: Any) -> bool:
        """Whether the batch's second tensor holds one class index per sample."""
        labels = [*tensors_in(batch)][1:2]
        return bool(labels) and labels[0].ndim == 1 and not labels[0].is_floating_point()

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Set up the tables, weigh each batch, or note a microbatch's errors."""
        if event is Event.FIT_START:
            self._begin(state)
        elif event is Event.BATCH_START:
            if (rows := state.microbatch.sample_indices) is None:
                raise ValueError(f"ImportanceSampling lost track of the samples: {_ONE_SAMPLE_PER_ROW}.")
            indices = state.device.tensor_to_device(torch.tensor(rows))
            targets, weights = state.get_targets(self.target_key), None
            if self.correction:  # even weights of one show a loss that cannot be weighted, before the first step
                _check_labels(targets.labels[0])
                weights = self._tables["weights"][indices] if state.timestamp.epoch > 0 else torch.ones_like(indices)
            state.targets = replace(targets, sample_indices=indices, sample_weights=weights)
        else:
            self._note_errors(state)

    def _begin(self, state: State) -> None:
        size = state.dataset_size
        if size is None:
            raise ValueError(
                "ImportanceSampling chooses samples by index. Use a BatchLoader, or a DataLoader over a map-style "
                "dataset with no sampler of its own."
            )
        if len(self._tables.get("errors", ())) != size:
            credit = torch.rand(size, generator=self.generator(state, same_on_all_ranks=True))
            fresh = torch.full((size,), _UNSEEN)
            self._tables = {"errors": torch.ones(size), "fresh": fresh, "credit": credit, "weights": torch.ones(size)}
            self._round = []
        for name in ("fresh", "weights"):
            self._tables[name] = state.device.tensor_to_device(self._tables[name])
        if self not in state.algorithms:  # a method that wraps this one passes on its events, but not its stages
            state.choose_samples = functools.partial(self._choose, state)

    @torch.no_grad()
    def _note_errors(self, state: State) -> None:
        logits, targets = logits_of(state.outputs), state.targets
        assert targets is not None
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise ValueError(f"ImportanceSampling needs scores (N, C) of two or more classes, not {logits.shape}.")
        soft = replace(targets, sample_weights=None).soft(logits)
        mass = soft.sum(dim=1, keepdim=True)
        errors = ((logits.softmax(dim=1, dtype=soft.dtype) - soft / mass) * (mass > 0)).nan_to_num(0).norm(dim=1)
        self._tables["fresh"][targets.sample_indices] = errors.float()

    @hookimpl
    def plan_batches(
        self, state: State, plan: BatchPlan, proceed: Callable[[BatchPlan], Iterable[Sequence[int]]]
    ) -> Iterable[Sequence[int]]:
        """Return the next round, or in the first epoch the loader's own order."""
        chosen = self._choose(state, plan.start, plan.batch_size, plan.epoch)
        return proceed(plan) if chosen is None else plan.batches_of(chosen)

    def _choose(self, state: State, start: int, batch_size: int, epoch: int | None = None) -> list[int] | None:
        epoch = int(state.timestamp.epoch) if epoch is None else epoch
        if epoch == 0:
            return None
        if self._round_start[0] != epoch or not 0 <= start - self._round_start[1] < len(self._round):
            self._round, self._round_start = self._draw_round(state, batch_size), (epoch, start)
        return self._round[start - self._round_start[1] :]

    def _draw_round(self, state: State, batch_size: int) -> list[int]:
        tables = self._tables
        dist.all_reduce(tables["fresh"], "MAX")
        fresh = tables["fresh"].cpu()
        tables["errors"] = torch.where(fresh == _UNSEEN, tables["errors"], fresh)
        tables["fresh"] = torch.full_like(tables["fresh"], _UNSEEN)
        is_even = self.max_error is not None and tables["errors"].mean() > self.max_error
        errors = torch.ones_like(fresh) if is_even else tables["errors"]
        probabilities = inclusion_probabilities(errors, self.keep, self.floor)
        # Credit builds up round by round, so a sample comes at an even pace and not by the toss of a coin.
        batches = max(round(self.keep * len(fresh) / batch_size), 1)
        credit = tables["credit"] + probabilities
        claims = credit.masked_fill(probabilities == 1, torch.inf)
        chosen = claims.topk(min(batches * batch_size, len(fresh))).indices.sort().values
        tables["credit"] = credit.index_add(0, chosen, -torch.ones(len(chosen)))
        weights = probabilities**-self.correction
        tables["weights"] = state.device.tensor_to_device(weights / weights[chosen].mean())
        order = torch.randperm(len(chosen), generator=self.generator(state, same_on_all_ranks=True))
        return chosen[order].tolist()

    def state_dict(self) -> dict[str, Any]:
        """Return the errors and the round under way."""
        return {"tables": self._tables, "round": torch.tensor(self._round), "round_start": self._round_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore them."""
        self._tables, self._round, self._round_start = state["tables"], state["round"].tolist(), state["round_start"]


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the method for a few epochs over many samples. With more epochs, a model learns the hard ones anyway."""
    has_plain_loss = "algorithms.LabelSmoothing" in settings  # its rule has tried the soft targets that both need
    is_short = _FEWEST_EPOCHS <= (situation.epochs or 0) <= _MOST_EPOCHS and situation.samples >= _FEWEST_SAMPLES
    if not (has_plain_loss and is_short and situation.can_choose_samples):
        return []
    reason = "After the first epoch, dwell on the samples that are not learnt yet, unless many labels seem wrong."
    return [Advice(reason, {"algorithms.ImportanceSampling": {"max_error": 0.45}})]
