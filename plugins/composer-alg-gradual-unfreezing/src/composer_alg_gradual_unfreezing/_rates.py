"""A factor on each parameter's learning rate, which schedulers and checkpoints never see."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_ONE_PER_PARAMETER = ("params", "param_names")


@contextlib.contextmanager
def scaled_rates(optimizer: Optimizer, factors: Mapping[Tensor, float]) -> Iterator[None]:
    """Split the optimizer's groups by factor for the length of each of its steps."""
    groups = optimizer.param_groups
    origins: list[dict[str, Any]] = []

    def split(*_: Any) -> None:
        pairs = [(group, part) for group in groups for part in _parts(group, factors)]
        origins[:], optimizer.param_groups = [group for group, _ in pairs], [part for _, part in pairs]

    def join(*_: Any) -> None:
        parts, optimizer.param_groups = optimizer.param_groups, groups
        for group, part in zip(origins, parts, strict=True):
            if any(group.get(key) is not part[key] for key in part.keys() - {"lr", *_ONE_PER_PARAMETER}):
                raise ValueError(
                    f"{type(optimizer).__name__} keeps state in its parameter groups, so their rates cannot vary by "
                    "layer. Pass GradualUnfreezing(lr_decay=1)."
                )

    with optimizer.register_step_pre_hook(split), optimizer.register_step_post_hook(join):
        try:
            yield
        finally:
            optimizer.param_groups = groups


def _parts(group: dict[str, Any], factors: Mapping[Tensor, float]) -> Iterator[dict[str, Any]]:
    places: dict[float, list[int]] = {}
    for at, parameter in enumerate(group["params"]):
        places.setdefault(factors.get(parameter, 1.0), []).append(at)
    for factor, own in places.items():
        lists = {key: [group[key][at] for at in own] for key in _ONE_PER_PARAMETER if key in group}
        yield {**group, **lists, "lr": group["lr"] * factor}
