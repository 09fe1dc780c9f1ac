"""Checking that what the user means to train is trained, while they add, replace and unfreeze layers."""

from __future__ import annotations

from collections.abc import Sequence

from composer_core.basics._frozen import trains
from composer_core.basics._messages import warn
from composer_core.basics._tensors import plain_name
from composer_core.engine.state import State
from composer_core.step._numbers import warn_of_half_weights
from composer_core.trainer._modes import is_dropout, parts_in_eval_mode


class ParameterChecks:
    """Compares the model with its optimizers, and says each thing that it finds once."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._told: set[str] = set()
        self._told_of_half_weights = False

    def check(self) -> None:
        """Warn of parameters that only the model or an optimizer has, of 16-bit ones, and of dropout left off."""
        self._check_optimizers()
        self._told_of_half_weights = self._told_of_half_weights or warn_of_half_weights(self._state.optimizers)
        for name, part in parts_in_eval_mode(self._state.model):
            layers = [layer for layer in part.modules() if not layer.training]
            learns = trains(part) and any(one.requires_grad for layer in layers for one in layer.parameters(False))
            if learns and any(map(is_dropout, layers)):
                self._tell(
                    f"{name} has trainable parameters and is in eval mode, as from_pretrained leaves a network, so its "
                    "dropout is off. Call its train() to train it, or its requires_grad_(False) to freeze it."
                )

    def _check_optimizers(self) -> None:
        state = self._state
        names = {parameter: name for name, parameter in state.model.named_parameters()}
        held = {one for optimizer in state.optimizers for group in optimizer.param_groups for one in group["params"]}
        if left_out := [plain_name(name) for one, name in names.items() if one.requires_grad and one not in held]:
            self._tell(
                f"No optimizer holds {_some(left_out)}, which will not be trained although requires_grad is set. Build "
                "the optimizer after the model's last change, or use its add_param_group. If that is meant, freeze "
                "them with requires_grad_(False), which also saves their gradients."
            )
        if strangers := sum(one.requires_grad for one in held - names.keys()):
            self._tell(
                f"The model does not have {strangers} of the optimizers' parameters, so checkpoints do not save them. "
                "If their layer was replaced, build the optimizer afterwards, or pass it to "
                "module_surgery.update_params_in_optimizer. Otherwise make them part of the model."
            )

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more parameters" if len(names) > 3 else "")
