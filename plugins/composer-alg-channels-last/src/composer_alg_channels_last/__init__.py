"""Keep convolution weights and images in NHWC order, which convolution kernels prefer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.advice import Advice, Situation
from composer_core.algorithm import Algorithm, Phase
from composer_core.batches import map_tensors
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.module_surgery import warn_no_effect
from composer_core.state import State

__all__ = ["ChannelsLast", "apply_channels_last"]


def apply_channels_last(model: nn.Module) -> None:
    """Store the model's 4-D parameters and buffers channels-last, in place. Their shapes and values stay the same.

    In your own loop, convert the images too: ``images.to(memory_format=torch.channels_last)``.
    """
    filters = _filters(model)
    if not filters:
        warn_no_effect("ChannelsLast", "2-D convolution", "Leave it out for this model.")
    for tensor in filters:  # not model.to(), which fails on a model that also has 3-D convolutions
        tensor.data = tensor.data.to(memory_format=torch.channels_last)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad = tensor.grad.to(memory_format=torch.channels_last)


class ChannelsLast(Algorithm):
    """Stores the weights channels-last, and the images too in training, evaluation and prediction."""

    events = (Event.INIT, Event.BEFORE_FORWARD, Event.EVAL_BEFORE_FORWARD, Event.PREDICT_BEFORE_FORWARD)
    phase = Phase.LAYOUT
    saves_time = True
    search_space = {}
    _has_convolutions = False

    @classmethod
    def applies_to(cls, model: nn.Module, batch: Any) -> bool:
        """Whether the model has 2-D convolutions."""
        return bool(_filters(model))

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Convert the weights, or the batch's images."""
        if event is Event.INIT:
            apply_channels_last(state.model)
            self._has_convolutions = bool(_filters(state.model))
        elif self._has_convolutions:
            state.batch = map_tensors(_images_channels_last, state.batch)


def _filters(model: nn.Module) -> list[Tensor]:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and tensor.ndim == 4]


def _images_channels_last(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4 and (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return tensor.to(memory_format=torch.channels_last)  # unlike contiguous(), this marks one channel as NHWC too
    return tensor


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the method for a convolutional network that can take it, as one that flattens with ``view`` cannot."""
    if len(filters := _filters(situation.model)) < 2:
        return []
    if "algorithms.ChannelsLast" not in settings:  # or it passed in the last round
        own = [tensor.data for tensor in filters]
        try:
            for tensor in filters:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
            model: Any = situation.model
            batch = map_tensors(_images_channels_last, situation.batch)
            model.loss(situation.outputs_of(batch), batch)
        except Exception as error:  # any other is from a loss that needs the outputs of training mode
            if isinstance(error, RuntimeError) and any(word in str(error) for word in ("view", "contiguous")):
                return []
        finally:
            for tensor, data in zip(filters, own, strict=True):
                tensor.data = data
    return [Advice("Keep images channels-last, as convolutions prefer.", {"algorithms.ChannelsLast": {}})]
