"""Moving an average of the weights towards the model."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn

from composer_core.weights import named_tensors, refresh_spectral_norm, singular_vectors


def check_smoothing(smoothing: float) -> None:
    """Refuse a smoothing that is no share."""
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing lies between 0 and 1, not {smoothing!r}.")


def _is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def drop_stale(average: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Remove from a weight set what the model has lost or now has in another shape, and return the set."""
    _drop_stale(average, named_tensors(model))
    return average


def _drop_stale(average: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    for name in [name for name, old in average.items() if name not in own or own[name].size() != old.size()]:
        del average[name]


@torch.no_grad()
def update_average(average: dict[str, Tensor], model: nn.Module, share: float) -> None:
    """Set a weight set to ``(1 - share) * average + share * model``, in place. For authors of averaging methods.

    It covers the trainable parameters and the normalisation statistics. Any that it lacks start as copies, in at
    least float32, since a small share would be lost to rounding in half precision. So does one whose shape has changed.
    """
    olds, news, own = [], [], named_tensors(model)
    _drop_stale(average, own)
    for name, tensor in own.items():
        if name in average:
            olds.append(average[name])
            news.append(tensor.to(average[name].dtype))
        elif (tensor.requires_grad or _is_statistic(name)) and not nn.parameter.is_lazy(tensor):
            average[name] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
    for kind in {type(old) for old in olds}:  # one call cannot take both sharded and whole tensors
        chosen = [index for index, old in enumerate(olds) if type(old) is kind]
        torch._foreach_lerp_([olds[index] for index in chosen], [news[index] for index in chosen], share)


def _warn_if_coarse(ema_model: nn.Module, smoothing: float) -> None:
    coarse = {parameter.dtype for parameter in ema_model.parameters()} & {torch.float16, torch.bfloat16}
    if coarse and 0 < smoothing < 1:
        warnings.warn(
            f"ema_model has {coarse.pop()} weights, in which an average's small steps are rounded away. Make it with "
            "copy.deepcopy(model).float().",
            stacklevel=4,
        )


@torch.no_grad()
def compute_ema(model: nn.Module, ema_model: nn.Module, smoothing: float = 0.99) -> None:
    """Set ``ema_model``, a copy of ``model``, to ``smoothing * ema_model + (1 - smoothing) * model``.

    Parameters and normalisation statistics are averaged. Other buffers, such as counters and masks, are copied.
    """
    check_smoothing(smoothing)
    own, averaged = named_tensors(model), named_tensors(ema_model)
    if different := own.keys() ^ averaged.keys():
        raise ValueError(f"Only one of the models has {min(different)}. Make ema_model with copy.deepcopy(model).")
    _warn_if_coarse(ema_model, smoothing)
    vectors = singular_vectors(ema_model)
    for name, tensor in averaged.items():
        if tensor.is_floating_point() and (isinstance(tensor, nn.Parameter) or _is_statistic(name)):
            tensor.lerp_(own[name].to(tensor), 1 - smoothing)
        elif name not in vectors:
            tensor.copy_(own[name])
    if vectors:  # they follow the average, which needs few iterations while it moves slowly
        refresh_spectral_norm(ema_model, averaged.values(), iterations=1 + round(50 * (1 - smoothing)))
