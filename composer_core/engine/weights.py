"""Lending other weights, or evaluation mode, to a model for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from composer_core._messages import warn
from composer_core.reproducibility import derive_seed, seed_context

if TYPE_CHECKING:
    from composer_core.state import State


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers by name, each once. These are the names in a weight set."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {plain_name(name): tensor for name, tensor in tensors}


def plain_name(name: str) -> str:
    """Return a parameter's name without the parts that compiling or activation checkpointing added."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


@contextlib.contextmanager
def preserved(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put the values of ``tensors`` back exactly when the block ends."""
    backups = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, backup in backups:
                tensor.copy_(backup)


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode for a block, and then give each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])  # for modules that do more in train() than set the flag
        for module, training in modes.items():
            module.training = training


@torch.no_grad()
def refresh_batch_norm(state: State, num_batches: int) -> bool:
    """Estimate the BatchNorm statistics anew for the present weights. Return ``False`` if there is no data for it."""
    norms = [module for module in state.model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    momenta = {layer: layer.momentum for layer in norms if layer.track_running_stats and layer.training}
    if not momenta or not num_batches:
        return True
    count, seed = 0, derive_seed(state.seed, "batch norm")
    with seed_context(seed), eval_mode(state.model), state.device.precision_context(state.precision):
        try:
            for count, batch in enumerate(state.sample_batches(num_batches), start=1):
                for layer in momenta:
                    layer.training, layer.momentum = True, 1 / count  # a plain mean; momentum=None reads the device
                state.model(batch)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
    state.parallelism.share_buffers(state)
    return count > 0


@contextlib.contextmanager
def evaluation_weights(state: State) -> Iterator[None]:
    """Give the model, for a block, the weights that it should be judged by. Training goes on bit for bit afterwards.

    Those are the weight set named by ``state.eval_weights``, and whatever an optimizer with ``eval()`` and ``train()``
    methods (a schedule-free one) puts in place, with statistics from its ``batch_norm_batches`` training batches.
    Enter this before ``eval_mode``, which would hide the layers whose statistics are frozen.
    """
    with contextlib.ExitStack() as stack:
        optimizer: Any
        for optimizer in state.optimizers:
            if hasattr(optimizer, "eval") and hasattr(optimizer, "train"):
                stack.enter_context(preserved(p for group in optimizer.param_groups for p in group["params"]))
                optimizer.eval()
                stack.callback(optimizer.train)
        batches = max((getattr(optimizer, "batch_norm_batches", 0) for optimizer in state.optimizers), default=0)
        if batches and state.eval_weights is None:
            stack.enter_context(preserved(state.model.buffers()))
            if not refresh_batch_norm(state, batches):
                warn(
                    "The optimizer's average is used with the BatchNorm statistics of the training weights, since "
                    "there is no training data to read again. Give the Trainer a train_dataloader that is not a "
                    "stream, or set the optimizer's batch_norm_batches to 0 to accept that."
                )
        if state.eval_weights is not None:
            own, lent = named_tensors(state.model), state.weight_sets[state.eval_weights]
            stack.enter_context(preserved(own[name] for name in lent))
            with torch.no_grad():
                for name, tensor in lent.items():
                    own[name].copy_(tensor)
        yield
