"""Loading a checkpoint's weights into a model."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from composer_core.basics._messages import warn
from composer_core.checkpoint._file import CheckpointError
from composer_core.engine.weights import plain_name


def load_weights(model: nn.Module, saved: dict[str, Any], ignored: Collection[str], strict: bool) -> None:
    """Load the weights by their plain names, or say what differs."""
    own = model.state_dict()
    name_of = {plain_name(name): name for name in own}
    sized = [name for name in name_of if not nn.parameter.is_lazy(own[name_of[name]])]
    missing = [name for name in sized if name not in saved and name not in ignored]
    unexpected = [name for name in saved if name not in name_of]
    if missing or unexpected:
        mismatch = f"The checkpoint lacks {_some(missing)} of the model's weights, and has {_some(unexpected)} extra."
        if strict or len(unexpected) == len(saved) > 0:
            cure = ", or pass load_strict_model_weights=False to load those that match" if strict else ""
            raise CheckpointError(f"{mismatch} Build the same model{cure}.")
        warn(mismatch)
    parameters = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    if any(name in parameters for name in _other_shapes(own, saved)):
        raise _shape_error(own, saved)
    _warn_of_untied_weights(model, saved)
    weights: Any = OrderedDict((name_of[name], value) for name, value in saved.items() if name in name_of)
    weights._metadata = getattr(own, "_metadata", {})  # without it, layers take the weights for an old torch's
    try:
        model.load_state_dict(weights, strict=False)  # a layer may give a buffer the saved shape, as observers do
    except RuntimeError as error:
        if not _other_shapes(model.state_dict(), saved):
            raise
        raise _shape_error(model.state_dict(), saved) from error


def _warn_of_untied_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    first_names: dict[Tensor, str] = {}
    for place, parameter in model.named_parameters(remove_duplicate=False):
        if type(saved.get(name := plain_name(place))) is Tensor:
            first = first_names.setdefault(parameter, name)
            if name != first and not saved[name].equal(saved[first]):
                warn(
                    f"The model ties {name} to {first}, and the checkpoint has different weights for them, so those of "
                    f"{first} are lost. Build the model without the tie, or name one of them in load_ignore_keys."
                )
                return


def _other_shapes(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the model's shape of each tensor that the checkpoint has in another."""
    tensors = {plain_name(name): one for name, one in own.items() if isinstance(one, Tensor)}
    shapes = {name: tuple(one.shape) for name, one in tensors.items() if not nn.parameter.is_lazy(one)}
    return {name: shape for name, shape in shapes.items() if name in saved and shape != tuple(saved[name].shape)}


def _shape_error(own: Mapping[str, Any], saved: Mapping[str, Any]) -> CheckpointError:
    shapes = _other_shapes(own, saved)
    name, keys = next(iter(shapes)), [f"state/model/{name}" for name in shapes]
    cure = f"pass load_ignore_keys={keys}" if len(keys) <= 12 else f"name all {len(keys)} in load_ignore_keys"
    return CheckpointError(
        f"{name} has shape {tuple(saved[name].shape)} in the checkpoint and {shapes[name]} in the model. To leave out "
        f"the weights that differ, {cure}."
    )


def _some(names: Sequence[str]) -> str:
    return f"{len(names)} ({', '.join(names[:5])}{', ...' if len(names) > 5 else ''})" if names else "none"
