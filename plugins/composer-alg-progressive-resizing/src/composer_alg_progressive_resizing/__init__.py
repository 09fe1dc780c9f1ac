"""Progressive resizing (fast.ai, 2018): train on small images first, and on full-size ones last."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from composer_core.advice import Advice, Situation
from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import Key, get_field, replace_field, select_rows, tensors_in
from composer_core.event import Event
from composer_core.logger import Logger, LogsChanges
from composer_core.state import State
from composer_image_ops import (
    check_images,
    field_or_none,
    has_images,
    host_random,
    is_channels_last,
    is_mask_of,
    pools_to_fixed_size,
    resize_bilinear,
    resize_nearest,
    warn_of_other_views,
)

__all__ = ["ProgressiveResizing", "resize_batch"]

_Change = Callable[[Tensor], Tensor]
_STAGES = ((0.5, 0.4), (0.72, 0.7))  # a scale, and the share of the run until which it holds
_FEWEST_UPDATES, _SMALLEST_MAP = 1500, 6  # in a short run, too few updates would see the full size


def resize_batch(
    input: Tensor,
    target: Any,
    scale_factor: float,
    mode: str = "resize",
    resize_targets: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Any]:
    """Return the images with each side multiplied by ``scale_factor``, and their targets.

    Args:
        input: Images ``(N, C, H, W)``, or clips ``(N, C, T, H, W)``, which keep all their frames.
        target: Their labels or masks.
        scale_factor: Above 0. From 1 on, nothing changes.
        mode: ``'resize'`` interpolates bilinearly; ``'crop'`` cuts one random box out of every image.
        resize_targets: Whether the targets are masks ``(N, ..., H, W)`` to shrink too. Their values are never blended.
        generator: A CPU generator for the crop, instead of torch's global one.
    """
    _check_mode(mode)
    check_images("ProgressiveResizing", input, clips=True)
    if not scale_factor > 0:
        raise ValueError(f"scale_factor must be above 0, not {scale_factor}.")
    _check_target(target, input, mode, resize_targets)
    if scale_factor >= 1:
        return input, target
    on_images, on_masks = _changes(input, scale_factor, mode, generator)
    return on_images(input), on_masks(target) if resize_targets else target


class ProgressiveResizing(LogsChanges, Algorithm):
    """Shrinks the training images at first, and grows them linearly to full size. Evaluation is at full size.

    Args:
        mode: ``'resize'`` interpolates bilinearly; ``'crop'`` cuts one random box out of every image.
        initial_scale: The first size, as a fraction of the full one.
        finetune_fraction: The fraction of the run, at its end, that is at full size.
        delay_fraction: The fraction of the run, at its start, that is at ``initial_scale``.
        size_increment: Widths are rounded to multiples of this.
        resize_targets: Whether the targets are masks to shrink too.
        input_key: The batch's field that holds the images.
        target_key: The batch's field that holds the masks.
        stages: Pairs of a width in pixels and the fraction of the run until which it holds, in place of the linear
            schedule. ``[(14, 0.4), (20, 0.7)]`` leaves the last 30% at full size.
    """

    events = (Event.FIT_START, Event.AFTER_DATALOADER)
    phase = Phase.RESIZE
    saves_time = True
    search_space = {
        "initial_scale": Range(0.4, 0.8),
        "delay_fraction": Range(0.1, 0.6),
        "finetune_fraction": Range(0.15, 0.4),
    }

    def __init__(
        self,
        mode: str = "resize",
        initial_scale: float = 0.5,
        finetune_fraction: float = 0.2,
        delay_fraction: float = 0.5,
        size_increment: int = 4,
        resize_targets: bool = False,
        input_key: Key = 0,
        target_key: Key = 1,
        *,
        stages: Sequence[Sequence[float]] | None = None,
    ) -> None:
        _check_mode(mode)
        _check_ramp(initial_scale, finetune_fraction, delay_fraction, size_increment)
        if stages is not None:
            _check_stages(stages)
            if (initial_scale, finetune_fraction, delay_fraction, size_increment) != (0.5, 0.2, 0.5, 4):
                raise ValueError(
                    "stages replaces initial_scale, finetune_fraction, delay_fraction and size_increment. Give either."
                )
        self.mode, self.initial_scale, self.size_increment = mode, initial_scale, size_increment
        self.finetune_fraction, self.delay_fraction, self.stages = finetune_fraction, delay_fraction, stages
        self.resize_targets, self.input_key, self.target_key = resize_targets, input_key, target_key

    @classmethod
    def applies_to(cls, model: torch.nn.Module, batch: Any) -> bool:
        """Whether the batch holds images, and the model pools them to a fixed size."""
        return has_images(batch) and pools_to_fixed_size(model)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Shrink the batch to the size that the schedule gives."""
        if event is Event.FIT_START:
            state.resolve("1dur")  # refuses a run whose progress cannot be told at each batch
            return
        images = state.batch_get_item(self.input_key)
        check_images("ProgressiveResizing", images, clips=True)
        target = field_or_none(state.batch, self.target_key)
        _check_target(target, images, self.mode, self.resize_targets)
        cure = "To shrink both, name the other in target_key and pass resize_targets=True."
        warn_of_other_views(self, state.batch, images, cure, target if self.resize_targets else None)
        scale = min(self._width(state.elapsed("dur"), images.shape[-1]) / images.shape[-1], 1.0)
        height, width = _scaled_size(images, scale)
        self.log_changes(state, logger, "progressive_resizing", height=height, width=width, scale_factor=scale)
        if scale == 1:
            return
        on_images, on_masks = _changes(images, scale, self.mode, self.generator(state) if self.mode == "crop" else None)
        state.batch_set_item(self.input_key, on_images(images))
        if self.resize_targets:
            state.batch_set_item(self.target_key, on_masks(target))
            state.targets = state.targets and state.targets.map(on_masks)

    def _width(self, progress: float, full: int) -> float:
        if self.stages is not None:
            return next((width for width, until in self.stages if progress < until), full)
        ramp = 1 - self.finetune_fraction - self.delay_fraction
        if progress >= 1 - self.finetune_fraction - 1e-9:
            return full
        grown = (progress - self.delay_fraction) / ramp if progress > self.delay_fraction else 0.0
        scale = self.initial_scale + (1 - self.initial_scale) * grown
        return full if scale == 1 else max(round(full * scale / self.size_increment), 1) * self.size_increment


def _scaled_size(images: Tensor, scale: float) -> list[int]:
    return [max(int(side * scale + 1e-9), 1) for side in images.shape[-2:]]


def _changes(images: Tensor, scale: float, mode: str, generator: torch.Generator | None) -> tuple[_Change, _Change]:
    """Return what shrinks the images, and what shrinks their masks to match."""
    height, width = _scaled_size(images, scale)
    if mode == "resize":
        size = (height, width)
        return functools.partial(resize_bilinear, size=size), functools.partial(resize_nearest, size=size)
    top, left = host_random(generator).integers([images.shape[-2] - height + 1, images.shape[-1] - width + 1]).tolist()

    def crop(batch: Tensor) -> Tensor:
        layout = torch.channels_last if is_channels_last(batch) else torch.contiguous_format
        return batch[..., top : top + height, left : left + width].contiguous(memory_format=layout)

    return crop, crop


def _check_target(target: Any, images: Tensor, mode: str, resize_targets: bool) -> None:
    if resize_targets and not is_mask_of(target, images):
        found = tuple(target.shape) if isinstance(target, Tensor) else type(target).__name__
        raise ValueError(f"resize_targets=True needs masks as large as the images, {tuple(images.shape)}, not {found}.")
    if mode == "crop" and not resize_targets and is_mask_of(target, images):
        raise ValueError("Cropped images would no longer match their masks. Pass resize_targets=True.")


def _check_mode(mode: str) -> None:
    if mode not in ("resize", "crop"):
        raise ValueError(f"mode must be 'resize' or 'crop', not {mode!r}.")


def _check_ramp(initial_scale: float, finetune_fraction: float, delay_fraction: float, size_increment: int) -> None:
    if not 0 < initial_scale <= 1:
        raise ValueError(f"initial_scale must be above 0 and at most 1, not {initial_scale}.")
    if not (finetune_fraction >= 0 and delay_fraction >= 0 and finetune_fraction + delay_fraction <= 1 + 1e-9):
        raise ValueError(
            "finetune_fraction and delay_fraction must not be negative, nor add up to more than 1, but are "
            f"{finetune_fraction} and {delay_fraction}."
        )
    if not isinstance(size_increment, int) or size_increment < 1:
        raise ValueError(f"size_increment must be a whole number from 1 on, not {size_increment}.")


def _check_stages(stages: Sequence[Sequence[float]]) -> None:
    if not (
        all(isinstance(stage, Sequence) and len(stage) == 2 for stage in stages)
        and all(isinstance(width, int) and width >= 1 and 0 < until <= 1 for width, until in stages)
        and all(first[1] < second[1] for first, second in itertools.pairwise(stages))
    ):
        raise ValueError(
            "stages must be pairs of a width in pixels and a rising fraction of the run, such as "
            f"[(14, 0.4), (20, 0.7)], not {stages}."
        )


def recommend(situation: Situation, settings: Mapping[str, Any]) -> list[Advice]:
    """Advise the method for a new convolutional classifier that takes any size, and whose last maps have room."""
    is_long_enough = (situation.updates or 0) >= _FEWEST_UPDATES
    if (
        situation.is_pretrained
        or situation.task != "multiclass"
        or not (is_long_enough and has_images(situation.batch))
    ):
        return []
    images = get_field(situation.batch, 0)
    maps = [call.shape for call in situation.calls if isinstance(call.layer, torch.nn.Conv2d)]
    if (
        len(maps) < 4
        or len([*tensors_in(situation.batch)]) != 2
        or min(*maps[-1][2:], *images.shape[2:]) < _SMALLEST_MAP
    ):
        return []
    stages = [[2 * round(images.shape[-1] * scale / 2), until] for scale, until in _STAGES]
    if "algorithms.ProgressiveResizing" not in settings and not _takes_widths(situation, [one for one, _ in stages]):
        return []
    reason = f"Begin on images of {stages[0][0]} pixels, and grow them to {images.shape[-1]}."
    return [Advice(reason, {"algorithms.ProgressiveResizing": {"stages": stages}}, length=1.15)]


def _takes_widths(situation: Situation, widths: Sequence[float]) -> bool:
    images, labels = tensors_in(few := select_rows(situation.batch, slice(2)))
    try:
        for width in widths:
            situation.outputs_of(replace_field(few, 0, resize_batch(images, labels, width / images.shape[-1])[0]))
    except Exception:  # models refuse a size in many ways
        return False
    return True
