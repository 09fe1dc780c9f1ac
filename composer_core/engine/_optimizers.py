"""An optimizer's state by parameter name, so that it does not depend on the order that surgery left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from composer_core.basics import dist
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


def _is_partitioned(optimizer: Optimizer) -> bool:
    """Whether each rank keeps the moments of only some parameters, as torch's ``ZeroRedundancyOptimizer`` does."""
    return hasattr(optimizer, "consolidate_state_dict")


def _whole_state(optimizer: Any) -> dict[str, Any]:
    if not _is_partitioned(optimizer):
        return optimizer.state_dict()  # type: ignore[no-any-return]
    optimizer.consolidate_state_dict()  # on rank 0, which writes
    return optimizer.state_dict() if dist.get_global_rank() == 0 else {**Optimizer.state_dict(optimizer), "state": {}}


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Return ``optimizer.state_dict()`` with names in place of the parameters' numbers."""
    names, saved = _names(optimizer, model), _whole_state(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    frozen = [name for name, parameter in zip(names, parameters, strict=True) if not parameter.requires_grad]
    return {
        **saved,
        **({"frozen": frozen} if frozen and len(optimizer.param_groups) > 1 else {}),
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
    built: int,
) -> Callable[[], None] | None:
    """Restore the moments, except of ``skipped`` parameters, and each group's settings, except those ``changed``.

    The saved run began with ``built`` groups. If it has parameters that this optimizer lacks, return a function that
    restores those, for when callbacks have had their chance to add them.
    """
    count, held, own = len(optimizer.param_groups), set(_names(optimizer, model)), named_tensors(model)
    added = [name for group in saved["param_groups"][count:] for name in group["params"]]
    has_grown = built <= count < len(saved["param_groups"]) and all(n in own and n not in held for n in added)
    if len(saved["param_groups"]) != count and not has_grown:
        raise CheckpointError(
            f"The checkpoint's {type(optimizer).__name__} has {len(saved['param_groups'])} parameter groups and this "
            f"one has {count}. Build the same groups, or pass load_ignore_keys=['state/optimizers']."
        )
    _load(optimizer, model, saved, changed, skipped)
    if all(name in held or name not in own for group in saved["param_groups"] for name in group["params"]):
        return None
    return functools.partial(_load_the_rest, optimizer, model, saved, count, skipped)


def _load_the_rest(
    optimizer: Optimizer, model: nn.Module, saved: dict[str, Any], loaded: int, skipped: Collection[str]
) -> None:
    own, held = named_tensors(model), set(_names(optimizer, model))
    for group in saved["param_groups"][len(optimizer.param_groups) :]:
        names = [name for name in group["params"] if name not in held]
        parameters = [own[name].requires_grad_(name not in saved.get("frozen", ())) for name in names]
        is_named = "param_names" in optimizer.param_groups[0]
        members = list(zip(names, parameters, strict=True)) if is_named else parameters
        optimizer.add_param_group({**{k: v for k, v in group.items() if k not in _MEMBERS}, "params": members})
    _load(optimizer, model, saved, [set(group) for group in saved["param_groups"][:loaded]], skipped)


def _load(
    optimizer: Optimizer, model: nn.Module, saved: dict[str, Any], changed: list[set[str]], skipped: Collection[str]
) -> None:
    groups = (Optimizer.state_dict(optimizer) if _is_partitioned(optimizer) else optimizer.state_dict())["param_groups"]
    for group, old, kept in zip(groups, saved["param_groups"], chain(changed, repeat(())), strict=False):
        group.update({key: value for key, value in old.items() if key not in (*kept, *_MEMBERS)})
    number_of = {name: number for number, name in enumerate(_names(optimizer, model))}
    was_parameter = {name for group in saved["param_groups"] for name in group["params"]}
    moments: dict[Any, dict[str, Tensor]] = {
        number_of.get(key, key): value
        for key, value in saved.get("state", {}).items()
        if key not in skipped and (key in number_of or key not in was_parameter)
    }
    rest = {key: value for key, value in saved.items() if key != "frozen"}
    optimizer.load_state_dict({**rest, "state": moments, "param_groups": groups})
