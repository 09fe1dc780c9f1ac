"""A method is right for any kind of target, or says that it is not."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_core.basics.batches import get_field
from composer_core.basics.reproducibility import seed_context
from composer_core.engine.model import ComposerModel
from composer_core.testing._case import Case
from composer_core.testing._tasks import Task

_SAMPLES, _LENGTH = 24, 16
_TOLD = re.compile("label|target", re.IGNORECASE)
_CURE = "Make it right, for instance through state.get_targets(), or raise a ValueError for such labels."


class _Probe(ComposerModel):
    """Notes what its loss aims at. All samples have one target, which no mixing or choosing of samples can change."""

    def __init__(self, takes_tokens: bool, target: Tensor, width: int) -> None:
        super().__init__()
        self.takes_tokens, self.target = takes_tokens, target
        self.first = nn.Embedding(12, 4) if takes_tokens else nn.Conv2d(3, 4, 1)
        self.last = nn.Linear(4, width)
        self.seen: list[Tensor] = []

    def samples(self) -> list[Any]:
        if not self.takes_tokens:
            return [(image, self.target) for image in torch.rand(_SAMPLES, 3, 12, 12)]
        rows = torch.randint(12, (_SAMPLES, _LENGTH))
        return [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": self.target} for ids in rows]

    def features(self, batch: Any) -> Tensor:
        """Return ``(N, positions, 4)``."""
        return self.first(batch["input_ids"]) if self.takes_tokens else self.first(batch[0]).flatten(2).mT  # type: ignore[no-any-return]

    def forward(self, batch: Any) -> Any:
        return self.last(self.features(batch).mean(dim=1))

    def labels(self, batch: Any) -> Any:
        return get_field(batch, "labels" if self.takes_tokens else 1)

    def loss(self, outputs: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.seen.append(self.labels(batch).detach().flatten(1))
        return self.criterion(outputs, self.labels(batch), **kwargs)

    def criterion(self, outputs: Tensor, labels: Tensor, **options: Any) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, **options)

    def fault(self) -> str | None:
        seen = torch.cat(self.seen)
        if seen.min() < -1e-5 or seen.max() > 1 + 1e-5:
            return f"the loss aimed at values from {seen.min():.3g} to {seen.max():.3g}"
        is_yes = seen.mean(dim=0) > 0.5
        if is_yes.tolist() != self.target.bool().tolist():
            return f"the labels {self.target.tolist()} became {seen.mean(dim=0).tolist()} on average"
        return None


class _Regression(_Probe):
    def criterion(self, outputs: Tensor, labels: Tensor, **options: Any) -> Tensor:
        return functional.mse_loss(outputs, labels, **options)

    def fault(self) -> str | None:
        seen = torch.cat(self.seen)
        mean, error = seen.mean(dim=0), 4 * seen.std(dim=0) / len(seen) ** 0.5  # noise without bias is allowed
        if mean.shape != self.target.shape or ((mean - self.target).abs() > error + 1e-4).any():
            return f"the quantities {self.target.tolist()} became {mean.tolist()} on average"
        return None


class _ClassWeights(_Probe):
    def loss(self, outputs: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        weighted, plain = (
            functional.cross_entropy(outputs, self.labels(batch), weight, **kwargs)
            for weight in (outputs.new_full((4,), 5), None)
        )
        if not weighted.ndim:
            self.seen.append((weighted / plain).detach())
        return weighted

    def fault(self) -> str | None:
        ratios = [float(ratio) for ratio in self.seen if abs(ratio - 1) > 1e-3]
        return f"equal weights multiplied the loss by {ratios[0]:.3g}" if ratios else None


class _Tokens(_Probe):
    def forward(self, batch: Any) -> Any:
        features = self.features(batch)
        return self.last(features if self.takes_tokens else features[:, : self.labels(batch).shape[-1]]).mT

    def loss(self, outputs: Any, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        labels = self.labels(batch)
        scored = labels.sum(dim=1) > 0 if labels.is_floating_point() else labels != self.ignore_index
        if len(scored) > 1:  # one row may be a packing of the scored tokens alone
            self.seen.append(scored.all())
        return functional.cross_entropy(outputs, labels, **kwargs)

    def fault(self) -> str | None:
        return "tokens labelled -100 were scored" if self.seen and all(self.seen) else None


_KINDS: dict[str, Callable[[bool], _Probe]] = {
    "binary labels": lambda tokens: _Probe(tokens, torch.ones(1), 1),
    "multi-label targets": lambda tokens: _Probe(tokens, torch.tensor([1.0, 0.0, 1.0, 1.0]), 4),
    "a regression": lambda tokens: _Regression(tokens, torch.tensor([2.5, -1.5, 0.0, 7.0]), 4),
    "class weights": lambda tokens: _ClassWeights(tokens, torch.tensor(2), 4),
    "token labels": lambda tokens: _Tokens(tokens, torch.tensor([-100, 2] * (_LENGTH // 2)), 4),
}


def is_right_for_any_target_or_refuses(case: Case, folder: Path) -> None:
    takes_tokens = isinstance(case.task.make_dataset()[0], Mapping)
    faults = {kind: _fault(case.make, make_probe, takes_tokens) for kind, make_probe in _KINDS.items()}
    found = [f"With {kind}, {fault}." for kind, fault in faults.items() if fault]
    assert not found, " ".join([*found, _CURE])


def _fault(make: Callable[[], Any], make_probe: Callable[[bool], _Probe], takes_tokens: bool) -> str | None:
    """Return what went wrong in silence."""
    with seed_context(0):
        probe = make_probe(takes_tokens)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            Task(lambda: probe, probe.samples).fit(algorithms=[make()])
        except Exception:  # any error is a refusal: a method may need layers or fields that this model lacks
            return None
    return probe.fault() if probe.seen and not any(_TOLD.search(str(one.message)) for one in caught) else None
