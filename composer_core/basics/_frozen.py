"""The parts of a model that do not train: finding them, and keeping a teacher out of surgery."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy


def trains(module: nn.Module) -> bool:
    """Whether any of its parameters takes a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


def is_frozen(module: nn.Module) -> bool:
    """Whether it has parameters, and none takes a gradient."""
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def frozen_networks(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield by name the largest parts of several layers that are frozen and wholly in eval mode."""
    for name, child in model.named_children():
        if list(child.children()) and is_frozen(child) and not any(layer.training for layer in child.modules()):
            yield prefix + name, child
        else:
            yield from frozen_networks(child, f"{prefix}{name}.")


def teachers(model: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of the fixed networks that stand beside the trained one, as a backbone does not.

    Such a network is called a teacher, or it is a frozen attribute of the model with as many outputs as another that
    trains. A copy of that other one does not count: it may be a mean teacher, which must keep the student's layers.
    """
    networks = [child for child in model.children() if list(child.children())]
    trained = [network for network in networks if trains(network)]
    for name, child in model.named_children():
        students = [other for other in trained if other is not child]
        if "teacher" in name.lower():
            is_teacher = is_frozen(child) or not child.training
        else:
            is_rival = not prefix and child in networks and is_frozen(child)
            is_teacher = is_rival and any(_outputs(student) == _outputs(child) for student in students)
        if not is_teacher:
            yield from teachers(child, f"{prefix}{name}.")
        elif not any(_is_copy(child, student) for student in students):
            yield prefix + name


def _outputs(network: nn.Module) -> tuple[int, ...]:
    return tuple(list(network.parameters())[-1].size()[:1])


def _is_copy(one: nn.Module, other: nn.Module) -> bool:
    ours, theirs = list(one.parameters()), list(other.parameters())
    if len(ours) != len(theirs) or any(is_lazy(parameter) or parameter.is_meta for parameter in ours + theirs):
        return False
    return all(torch.equal(a, b.to(a)) for a, b in zip(ours, theirs, strict=True))


@contextlib.contextmanager
def hidden(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Keep the named modules out of every walk through ``model`` for a block. They stay attributes of their parents."""
    with contextlib.ExitStack() as stack:
        for name, module in list(model.named_modules()):
            if name in names:
                path, _, attribute = name.rpartition(".")
                parent = model.get_submodule(path)
                stack.callback(_show, parent, attribute)
                parent._modules[attribute], vars(parent)[attribute] = None, module
        yield


def _show(parent: nn.Module, attribute: str) -> None:
    if attribute in vars(parent):  # or else the block has assigned another module
        parent._modules[attribute] = vars(parent).pop(attribute)
