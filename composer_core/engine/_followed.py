"""Keeping a weight set true to a model whose layers are replaced."""

from __future__ import annotations

from torch import Tensor, nn

from composer_core.basics._tensors import plain_name


class FollowedSet:
    """One of ``sets``, which forgets a layer once another parameter has taken the name of one of that layer's."""

    def __init__(self, model: nn.Module, sets: dict[str, dict[str, Tensor]], name: str) -> None:
        self._model, self._sets, self._name = model, sets, name
        self.accept()

    def accept(self) -> None:
        """Take the set to be of the model as it stands."""
        self._parameters = dict(self._model.named_parameters())

    def __call__(self) -> dict[str, Tensor]:
        """Return the set, which is empty until it has been made."""
        weights, before = self._sets.get(self._name, {}), self._parameters
        self.accept()
        new = (name for name, one in self._parameters.items() if _replaces(one, before.get(name, one)))
        if layers := {_layer_of(plain_name(name)) for name in new}:
            for name in [name for name in weights if _layer_of(name) in layers]:
                del weights[name]
        return weights


def _replaces(new: Tensor, old: Tensor) -> bool:
    """Whether it is another parameter, and not the gathered form of a sharded one."""
    return new is not old and hasattr(new, "full_tensor") == hasattr(old, "full_tensor")


def _layer_of(name: str) -> str:
    """Return the name of the module that holds a tensor."""
    return name.rpartition(".")[0]
