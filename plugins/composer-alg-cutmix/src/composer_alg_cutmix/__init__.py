"""CutMix (Yun et al., 2019): paste a box of one image into another, and mix their labels by area."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import Key
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.state import State
from composer_image_ops import (
    box_starts,
    check_images,
    has_images,
    host_random,
    is_mask_of,
    random_pairing,
    side_in_pixels,
    take_rows,
    warn_of_other_views,
)

__all__ = ["CutMix", "cutmix_batch"]

Box = tuple[int, int, int, int]


def cutmix_batch(
    input: Tensor,
    target: Tensor,
    length: float | None = None,
    alpha: float = 1.0,
    bbox: Box | None = None,
    indices: Tensor | None = None,
    uniform_sampling: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, float, Box]:
    """Return the images with a box of ``input[indices]`` pasted in, ``target[indices]``, ``area`` and the box.

    ``area`` is the fraction of each image that is still its own, so train on
    ``area * loss(outputs, target) + (1 - area) * loss(outputs, permuted_target)``.

    Args:
        input: Images ``(N, C, H, W)``, or clips ``(N, C, T, H, W)``.
        target: Their labels ``(N, ...)``.
        length: The box's sides before clipping: a fraction of the image's if below 1, and else pixels.
        alpha: Without ``length`` or ``bbox``, the box's area is drawn from Beta(alpha, alpha). 0 mixes nothing.
        bbox: The box itself, as ``(row0, col0, row1, col1)``.
        indices: Each image's partner. By default a random permutation.
        uniform_sampling: Cover each pixel equally often, instead of centring the box on a random pixel.
        generator: A CPU generator to draw from, instead of torch's global one.
    """
    _check_alpha(alpha)
    _check_batch(input, target)
    if bbox is None:
        bbox = _draw_box(input, length, alpha, uniform_sampling, generator)
    elif length is not None:
        raise ValueError("Give either length or bbox: each sets the size of the box.")
    elif not (0 <= bbox[0] <= bbox[2] <= input.shape[-2] and 0 <= bbox[1] <= bbox[3] <= input.shape[-1]):
        raise ValueError(f"bbox must be (row0, col0, row1, col1) within {tuple(input.shape[-2:])}, not {bbox}.")
    indices = random_pairing(len(input), indices, generator)
    return _paste(input, indices, bbox), take_rows(target, indices), 1 - _share(bbox, input), bbox


class CutMix(Algorithm):
    """Pastes a box of another image of the batch into each one. Labels are mixed by area; masks get the same box.

    Args:
        alpha: The box's area is drawn from Beta(alpha, alpha). 0 mixes nothing.
        interpolate_loss: Call the loss once for each set of labels, instead of once on soft targets.
        uniform_sampling: Cover each pixel equally often, instead of centring the box on a random pixel.
        input_key: The batch's field that holds the images.
        target_key: The batch's field that holds the labels or masks.
    """

    events = (Event.BEFORE_TRAIN_BATCH,)
    phase = Phase.MIX
    # One order with MixUp, so that the order in which they are listed does not change the run.
    runs_before = ("MixUp",)
    search_space = {"alpha": Range(0.1, 2.0, log=True)}

    def __init__(
        self,
        alpha: float = 1.0,
        interpolate_loss: bool = False,
        uniform_sampling: bool = False,
        input_key: Key = 0,
        target_key: Key = 1,
    ) -> None:
        _check_alpha(alpha)
        self.alpha, self.interpolate_loss, self.uniform_sampling = alpha, interpolate_loss, uniform_sampling
        self.input_key, self.target_key = input_key, target_key

    @classmethod
    def applies_to(cls, model: torch.nn.Module, batch: Any) -> bool:
        """Whether the batch holds images."""
        return has_images(batch)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Paste the box, and mix the targets to match."""
        images, targets = state.batch_get_item(self.input_key), state.get_targets(self.target_key)
        labels = state.batch_get_item(self.target_key)
        _check_batch(images, labels)
        if labels.ndim >= 3 and not is_mask_of(labels, images):
            raise ValueError(
                f"CutMix cannot give masks of shape {tuple(labels.shape)} the same box as images of shape "
                f"{tuple(images.shape)}. Make them one size; ProgressiveResizing does with resize_targets=True."
            )
        warn_of_other_views(self, state.batch, images, "Join them in one field.", labels)
        generator = self.generator(state)
        box = _draw_box(images, None, self.alpha, self.uniform_sampling, generator)
        partners = random_pairing(len(images), None, generator).to(images.device, non_blocking=True)
        paste = functools.partial(_paste, partners=partners, box=box)
        state.batch_set_item(self.input_key, paste(images))
        if labels.ndim >= 3:  # each pixel still has one true class, which the metrics should see too
            state.batch_set_item(self.target_key, paste(labels))
            state.targets = state.targets and targets.map(paste)
        else:
            state.targets = targets.mix(partners, _share(box, images), self.interpolate_loss)


def _draw_box(
    images: Tensor, length: float | None, alpha: float, uniform_sampling: bool, generator: torch.Generator | None
) -> Box:
    height, width = images.shape[-2:]
    draw = host_random(generator)
    if length is None:
        fraction = math.sqrt(draw.beta(alpha, alpha)) if alpha else 0.0
        sides = int(fraction * height), int(fraction * width)
    else:
        sides = side_in_pixels(length, height), side_in_pixels(length, width)
    choices = box_starts(height, sides[0], uniform_sampling), box_starts(width, sides[1], uniform_sampling)
    top, left = (starts[int(draw.random() * len(starts))] for starts in choices)
    return max(top, 0), max(left, 0), min(top + sides[0], height), min(left + sides[1], width)


def _paste(batch: Tensor, partners: Tensor, box: Box) -> Tensor:
    region = (..., slice(box[0], box[2]), slice(box[1], box[3]))
    pasted = batch.clone()
    pasted[region] = take_rows(batch[region], partners)
    return pasted


def _share(box: Box, images: Tensor) -> float:
    return (box[2] - box[0]) * (box[3] - box[1]) / (images.shape[-2] * images.shape[-1])


def _check_batch(images: Any, labels: Tensor) -> None:
    check_images("CutMix", images, clips=True)
    if len(images) != len(labels):
        raise ValueError(f"CutMix got {len(images)} images but {len(labels)} labels.")


def _check_alpha(alpha: float) -> None:
    if not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be zero or a positive number, not {alpha}.")
