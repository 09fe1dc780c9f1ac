"""A model's parameters by depth."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch import nn

_STACKS = (nn.Sequential, nn.ModuleList)


def parameter_levels(model: nn.Module) -> list[list[nn.Parameter]]:
    """Return the parameters from the input up: those before the first block, each block's, and the head's.

    A block is an innermost module of several layers that stands in a ``Sequential`` or ``ModuleList`` with others of
    its class, such as a residual or a transformer block. What lies between two blocks goes with the upper one. In a
    model without blocks each weight matrix begins a level. The order is that in which the modules were registered.

    >>> tuple(map(len, parameter_levels(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)))))
    (4, 2)
    """
    parameters = list(model.parameters())
    place = {parameter: at for at, parameter in enumerate(parameters)}
    if blocks := [[place[one] for one in block.parameters()] for block in _blocks(model)]:
        starts = [min(blocks[0]), *(max(block) + 1 for block in blocks)]
    else:
        starts = [at for at, parameter in enumerate(parameters) if parameter.ndim > 1]
    edges = sorted({0, *starts, len(parameters)})
    return [parameters[start:end] for start, end in itertools.pairwise(edges)]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    children = list(module.children())
    for child in children:
        is_repeated = len(children) == 1 or sum(type(other) is type(child) for other in children) > 1
        if inner := list(_blocks(child)):
            yield from inner
        elif isinstance(module, _STACKS) and is_repeated and sum(one.ndim > 1 for one in child.parameters()) > 1:
            yield child
