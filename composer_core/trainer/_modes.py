"""Which of a model's modules train, and which stay in eval mode."""

from __future__ import annotations

from composer_core.engine.model import ComposerModel


def switch_to_training(model: ComposerModel) -> None:
    """Switch a model that is wholly in eval mode. In any other, each module keeps its mode."""
    # A new wrapper, loss or metric starts in training mode whatever the network inside it is in, so they do not count.
    layers = [module for module in model.modules() if list(module.parameters(False)) or not list(module.children())]
    if not any(layer.training for layer in layers if not hasattr(layer, "reduction") and not hasattr(layer, "compute")):
        model.train()
