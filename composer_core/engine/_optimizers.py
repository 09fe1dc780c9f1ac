"""An optimizer's state by parameter name, so that it does not depend on the order that surgery left."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from composer_core.basics._plain import CheckpointError, describe
from composer_core.basics._tensors import named_tensors

_MEMBERS = ("params", "param_names")


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """Return the name of each parameter, in the order in which the optimizer numbers them."""
    name_of = {tensor: name for name, tensor in named_tensors(model).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [name_of.get(parameter, f"<outside the model {index}>") for index, parameter in enumerate(parameters)]


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each group's present hyperparameters."""
    return [{k: describe(v) for k, v in group.items() if k not in _MEMBERS} for group in optimizer.param_groups]


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Return ``optimizer.state_dict()`` with names in place of the parameters' numbers."""
    names, saved = _names(optimizer, model), optimizer.state_dict()
    return {
        **saved,
        "state": {names[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()},
        "param_groups": [{**group, "params": [names[i] for i in group["params"]]} for group in saved["param_groups"]],
    }


def changed_settings(optimizer: Optimizer, configured: list[dict[str, Any]] | None) -> list[set[str]]:
    """Return each group's hyperparameters that this script set up otherwise than the saved run's, ``configured``."""
    pairs = zip(group_settings(optimizer), configured or (), strict=False)
    changed = [{key for key in now if key in then and now[key] != then[key]} for now, then in pairs]
    return [keys | {"initial_lr"} if "lr" in keys else keys for keys in changed]


def load_optimizer_state(
    optimizer: Optimizer,
    model: nn.Module,
    saved: dict[str, Any],
    changed: list[set[str]],
    skipped: Collection[str],
) -> None:
    """Restore the moments, except of ``skipped`` parameters, and each group's settings, except those ``changed``."""
    groups = optimizer.state_dict()["param_groups"]
    if len(saved["param_groups"]) != len(groups):
        raise CheckpointError(
            f"The checkpoint's {type(optimizer).__name__} has {len(saved['param_groups'])} parameter groups and this "
            f"one has {len(groups)}. Build the same groups, or pass load_ignore_keys=['state/optimizers']."
        )
    for group, old, kept in zip(groups, saved["param_groups"], chain(changed, repeat(())), strict=False):
        group.update({key: value for key, value in old.items() if key not in (*kept, *_MEMBERS)})
    number_of = {name: number for number, name in enumerate(_names(optimizer, model))}
    was_parameter = {name for group in saved["param_groups"] for name in group["params"]}
    moments: dict[Any, dict[str, Tensor]] = {
        number_of.get(key, key): value
        for key, value in saved.get("state", {}).items()
        if key not in skipped and (key in number_of or key not in was_parameter)
    }
    optimizer.load_state_dict({**saved, "state": moments, "param_groups": groups})
