"""The weights that models had before the average was put into them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from composer_core.weights import named_tensors, plain_name


class SetAside:
    """Copies of weights by layer, so that none ends up in a copy of its model, or in a layer that replaced its own."""

    def __init__(self) -> None:
        self._copies: dict[weakref.ref[nn.Module], dict[str, Tensor]] = {}

    def keep(self, model: nn.Module, names: Iterable[str]) -> None:
        """Copy the named tensors, except those that are set aside already."""
        self._copies = {layer: copies for layer, copies in self._copies.items() if layer() is not None}
        own, layers = named_tensors(model), {plain_name(f"{path}."): layer for path, layer in model.named_modules()}
        for name in names:
            path, _, attribute = name.rpartition(".")
            copies = self._copies.setdefault(weakref.ref(layers[f"{path}."]), {})
            if attribute not in copies:
                copies[attribute] = own[name].detach().clone()

    @torch.no_grad()
    def give_back(self, model: nn.Module) -> None:
        """Put back what was set aside for this model's layers, where they still have such a tensor."""
        for layer in model.modules():
            for attribute, copy in self._copies.pop(weakref.ref(layer), {}).items():
                tensor = getattr(layer, attribute, None)
                if tensor is not None and tensor.size() == copy.size():
                    tensor.copy_(copy)
