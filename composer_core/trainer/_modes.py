"""Which of a model's modules train, and which stay in eval mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import nn

from composer_core.basics._frozen import is_frozen, trains
from composer_core.basics._messages import warn

_BatchNorm = nn.modules.batchnorm._BatchNorm


def switch_to_training(model: nn.Module) -> None:
    """Switch a model that is wholly in eval mode, or a part that was given adapters. Other modules keep their modes."""
    parts = [part for _, part in parts_in_eval_mode(model)]
    if not _is_wholly_in_eval_mode(model):
        for part in filter(_has_new_adapter, parts):
            _train_except(part, [one for one in part.modules() if isinstance(one, _BatchNorm) and not trains(one)])
    elif model.training:  # its networks were loaded in eval mode one by one, and a frozen one is meant to stay so
        _train_except(model, filter(is_frozen, parts) if trains(model) else ())
    else:
        model.train()
        _warn_of_frozen_networks(model)


def parts_in_eval_mode(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield by name the outermost modules below ``model`` that are in eval mode."""
    for name, child in model.named_children():
        if child.training:
            yield from parts_in_eval_mode(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def is_dropout(layer: nn.Module) -> bool:
    """Whether it drops anything in training mode."""
    return isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p > 0


def _is_wholly_in_eval_mode(model: nn.Module) -> bool:
    # A new wrapper, loss or metric starts in training mode whatever the network inside it is in, so they do not count.
    layers = [module for module in model.modules() if list(module.parameters(False)) or not list(module.children())]
    return not any(
        layer.training for layer in layers if not hasattr(layer, "reduction") and not hasattr(layer, "compute")
    )


def _has_new_adapter(part: nn.Module) -> bool:
    return any(hasattr(layer, "base_layer") and layer.training and trains(layer) for layer in part.modules())


def _train_except(model: nn.Module, parts: Iterable[nn.Module]) -> None:
    kept = [part for part in parts if not part.training]
    model.train()
    for part in kept:
        part.eval()


def _warn_of_frozen_networks(model: nn.Module) -> None:
    for name, child in model.named_children():
        moving = (one for one in child.modules() if one.training and (is_dropout(one) or isinstance(one, _BatchNorm)))
        if is_frozen(child) and any(True for _ in moving):
            warn(
                f"The whole model was in eval mode and is switched to training, with it the frozen {name} and its "
                f"dropout or BatchNorm. To keep that fixed, call model.train() and then model.{name}.eval()."
            )
