"""Finding where a model's frozen lower part ends, and running only the part below or above that cut.

The model's own ``forward`` always runs, so nothing has to be traced. Above the cut, the modules below it return
tensors of the right shape that hold nothing, and the stored features replace the input of the module at the cut.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.batches import copy_containers, map_tensors, tensors_in
from composer_core.module_surgery import wrapped_forward


class _Reached(Exception):
    """Ends a forward pass that has come far enough."""


@dataclass
class _Call:
    module: nn.Module
    input: Tensor | None
    input_version: int
    parent: _Call | None
    output: Any = None
    children: list[_Call] = field(default_factory=list)


class Cut:
    """The first tensor that ``module`` is given, which follows from the batch and from frozen weights alone.

    Attributes:
        name: The module's name in the model.
        below: The modules that need not run once that tensor is known.
    """

    def __init__(self, name: str, module: nn.Module, skipped: Sequence[_Call], sizes: tuple[int, ...]) -> None:
        self.name, self._module, self._traced_sizes = name, module, sizes
        self._outputs: dict[nn.Module, list[Any]] = {}
        for call in skipped:
            shapes = map_tensors(functools.partial(torch.empty_like, device="meta"), call.output)
            self._outputs.setdefault(call.module, []).append(shapes)
        self.below = list(self._outputs)
        self._left: dict[nn.Module, list[Any]] = {}
        self._features: Tensor | None = None
        self._fills_with_nan = self._is_above = False

    def features(self, model: nn.Module, batch: Any) -> Tensor:
        """Run the model up to the cut."""
        found = []

        def stop(module: nn.Module, args: Any, kwargs: Any) -> None:
            found.append(_first_tensor(args, kwargs))
            raise _Reached

        with (
            self._module.register_forward_pre_hook(stop, with_kwargs=True, prepend=True),
            contextlib.suppress(_Reached),
        ):
            model(copy_containers(batch))
        if not found or found[0] is None:
            raise RuntimeError(f"FeatureCache needs every batch to pass through {self.name}, and one did not.")
        return found[0]

    @contextlib.contextmanager
    def bypassed(self, features: Tensor, fill_with_nan: bool = False) -> Iterator[None]:
        """Have the next forward pass start from ``features``."""
        self._features, self._fills_with_nan, self._is_above = features, fill_with_nan, False
        self._left = {module: list(outputs) for module, outputs in self._outputs.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped_forward(self._module, self._resume))
            for module in self.below:
                stack.enter_context(wrapped_forward(module, functools.partial(self._skip, module)))
            yield
        self._features = None

    @torch.compiler.disable
    def _skip(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_above or not self._left[module]:  # it is shared, and this call is a later one
            return forward(*args, **kwargs)
        return map_tensors(self._placeholder, self._left[module].pop(0))

    def _placeholder(self, traced: Tensor) -> Tensor:
        assert self._features is not None
        shape = list(traced.shape)
        for axis, size in enumerate(self._traced_sizes):
            if len(shape) > 2 * axis and shape[axis] == size:
                shape[axis] = self._features.shape[axis]
        empty = torch.empty(shape, dtype=traced.dtype, device=self._features.device)
        return empty.fill_(math.nan) if self._fills_with_nan else empty

    def _resume(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_above:
            raise RuntimeError(f"FeatureCache needs {self.name} to run once for each batch, and it ran again.")
        stale, self._is_above = _first_tensor(args, kwargs), True
        args = tuple(self._features if one is stale else one for one in args)
        return forward(*args, **{name: self._features if one is stale else one for name, one in kwargs.items()})


def _first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    return next((one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)), None)


def possible_cuts(model: nn.Module, batch: Any, sizes: tuple[int, ...]) -> Iterator[Cut]:
    """Yield the places where a cut may lie, the highest first. ``sizes`` are the batch's rows, and any padded length.

    A skip connection around a place rules it out, which only a trial shows.
    """
    calls, names = _trace(model, batch), {module: name for name, module in model.named_modules()}
    first_users: dict[tuple[int, int], _Call] = {}  # the outermost, and one before a dropout rather than after it
    for call in calls:
        if call.input is not None and _is_features(call.input, sizes[0]):
            first_users.setdefault((id(call.input), call.input_version), call)
    for call in reversed(first_users.values()):
        skipped = [one for one in _finished_before(call) if _is_features(one.output, sizes[0])]
        is_first_call = next(one for one in calls if one.module is call.module) is call
        if is_first_call and any(True for one in skipped for _ in one.module.parameters()):
            yield Cut(names[call.module], call.module, skipped, sizes)


def _is_features(output: Any, rows: int) -> bool:
    tensors = list(tensors_in(output))
    return bool(tensors) and all(
        one.is_floating_point() and not one.requires_grad and one.shape[:1] == (rows,) for one in tensors
    )


def _finished_before(call: _Call) -> list[_Call]:
    if call.parent is None:
        return []
    siblings = call.parent.children
    return _finished_before(call.parent) + siblings[: next(at for at, one in enumerate(siblings) if one is call)]


def _trace(model: nn.Module, batch: Any) -> list[_Call]:
    """Return the modules' calls in the order that they begin, up to the first whose output needs a gradient."""
    calls: list[_Call] = []
    running: list[_Call] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        given = _first_tensor(args, kwargs)
        call = _Call(module, given, -1 if given is None else given._version, running[-1] if running else None)
        if call.parent is not None:
            call.parent.children.append(call)
        calls.append(call)
        running.append(call)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        running.pop().output = output
        if any(tensor.requires_grad for tensor in tensors_in(output)):
            raise _Reached

    with contextlib.ExitStack() as stack, torch.enable_grad(), contextlib.suppress(_Reached):
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        model(copy_containers(batch))
    return calls
