"""Selective backprop (Jiang et al., 2019): train on the samples of each batch whose loss is high."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.algorithm import Algorithm, Phase, Range
from composer_core.batches import Key, count_samples, get_field, replace_field, split_batch
from composer_core.event import Event
from composer_core.logger import Logger
from composer_core.state import State
from composer_image_ops import check_images, field_or_none, is_mask_of, resize_bilinear, resize_nearest, take_rows

__all__ = ["SelectiveBackprop", "select_using_loss", "should_selective_backprop"]


def should_selective_backprop(
    current_duration: float, batch_idx: int, start: float = 0.5, end: float = 0.9, interrupt: int = 2
) -> bool:
    """Whether to select from this batch.

    Args:
        current_duration: The fraction of the run that is done.
        batch_idx: The batch's place in its epoch, from 0.
        start: The fraction of the run at which selecting starts.
        end: The fraction at which it ends.
        interrupt: Every this many batches, one is trained on whole. 0 means never.
    """
    _check_schedule(start, end, interrupt)
    return start <= current_duration < end and (interrupt == 0 or (batch_idx + 1) % interrupt != 0)


def select_using_loss(
    input: Tensor,
    target: Tensor,
    model: Callable[[Tensor], Any],
    loss_fun: Callable[..., Tensor],
    keep: float = 0.5,
    scale_factor: float = 1,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Return a fraction of the samples and their targets, drawn with odds ``percentile of loss ** (1 / keep - 1)``.

    Args:
        input: Samples ``(N, ...)``.
        target: Their labels.
        model: Maps samples to outputs. Its dropout and BatchNorm layers score in evaluation mode.
        loss_fun: Called as ``loss_fun(outputs, target, reduction='none')``.
        keep: The fraction to return.
        scale_factor: Below 1, images are scored at this fraction of their size, which is cheaper.
        generator: A CPU generator to draw from, instead of torch's global one.
    """
    _check_selection(keep, scale_factor)
    with _scoring(model):
        losses = _row_losses(loss_fun(model(_shrink(input, scale_factor)), target, reduction="none"), len(input))
    if losses is None:
        raise ValueError("loss_fun must return a loss for each sample when it is called with reduction='none'.")
    rows = _choose(losses, keep, generator)
    return take_rows(input, rows), take_rows(target, rows)


class SelectiveBackprop(Algorithm):
    """Scores each batch with a forward pass, and trains on a part of it that favours high losses.

    Args:
        start: The fraction of the run at which selecting starts.
        end: The fraction at which it ends.
        keep: The fraction of each batch to train on.
        scale_factor: Below 1, images are scored at this fraction of their size, which is cheaper.
        interrupt: Every this many batches, one is trained on whole. 0 means never.
        input_key: The batch's field that holds the images to shrink for scoring.
        target_key: The batch's field that holds the labels. Masks there are shrunk with the images.
    """

    events = (Event.FIT_START, Event.AFTER_DATALOADER)
    phase = Phase.SELECT
    refuses_sharding = "ranks whose batches differ in size would score them in different numbers of passes"
    search_space = {"start": Range(0.2, 0.6), "keep": Range(0.25, 0.6), "interrupt": [0, 2, 4]}

    def __init__(
        self,
        start: float = 0.5,
        end: float = 0.9,
        keep: float = 0.5,
        scale_factor: float = 1.0,
        interrupt: int = 2,
        input_key: Key = 0,
        target_key: Key = 1,
    ) -> None:
        _check_schedule(start, end, interrupt)
        _check_selection(keep, scale_factor)
        self.start, self.end, self.keep, self.scale_factor, self.interrupt = start, end, keep, scale_factor, interrupt
        self.input_key, self.target_key = input_key, target_key

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Replace the batch by the chosen samples, when the schedule says so."""
        if event is Event.FIT_START:
            state.resolve("1dur")  # refuses a run whose progress cannot be told at each batch
            return
        if self.scale_factor < 1:  # now, and not half way through the run
            check_images("SelectiveBackprop with a scale_factor", state.batch_get_item(self.input_key), clips=True)
        progress, place = state.elapsed("dur"), int(state.timestamp.batch_in_epoch)
        if self.keep < 1 and should_selective_backprop(progress, place, self.start, self.end, self.interrupt):
            rows = _choose(self._score(state), self.keep, self.generator(state))
            state.microbatch = state.microbatch.select(rows)

    def _score(self, state: State) -> Tensor:
        spec, size = state.train_spec, state.device_train_microbatch_size
        assert spec is not None
        pieces = [state.batch] if size is None else spec.split_batch(state.batch, size)
        pieces = pieces if spec.microbatch_transforms is None else [*map(spec.microbatch_transforms, pieces)]
        with _scoring(state.model), state.device.precision_context(state.precision):
            return torch.cat([_sample_losses(state.model, self._shrunk(piece)) for piece in pieces])

    def _shrunk(self, batch: Any) -> Any:
        if self.scale_factor == 1:
            return batch
        images, target = get_field(batch, self.input_key), field_or_none(batch, self.target_key)
        small = _shrink(images, self.scale_factor)
        batch = replace_field(batch, self.input_key, small)
        if is_mask_of(target, images):
            return replace_field(batch, self.target_key, resize_nearest(target, (small.shape[-2], small.shape[-1])))
        return batch


@contextlib.contextmanager
def _scoring(model: Any) -> Iterator[None]:
    """Turn off gradients, dropout and batch statistics. Containers keep their mode, and so outputs their form."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    layers = [module for module in modules if module.training and _is_layer(module)]
    try:
        for layer in layers:
            layer.training = False
        with torch.no_grad():
            yield
    finally:
        for layer in layers:
            layer.training = True


def _is_layer(module: nn.Module) -> bool:
    """Whether it is a leaf, or a norm that has children, such as an activation or a parametrization."""
    is_norm = any(hasattr(module, name) for name in ("running_mean", "running_var"))
    return is_norm or next(module.children(), None) is None


def _sample_losses(model: Any, batch: Any) -> Tensor:
    outputs, count = model(batch), count_samples(batch)
    with contextlib.suppress(TypeError):
        if (losses := _row_losses(model.loss(outputs, batch, reduction="none"), count)) is not None:
            return losses
    # This loss can only average, so it is asked about one sample at a time. Outputs other than a tensor of rows may
    # hold an average already, and must be computed again.
    samples = split_batch(batch, 1)
    rows = outputs.split(1) if isinstance(outputs, Tensor) and outputs.shape[:1] == (count,) else map(model, samples)
    means = [_total(model.loss(row, sample)).mean() for row, sample in zip(rows, samples, strict=True)]
    return torch.stack(means).nan_to_num(0)


def _total(loss: Any) -> Any:
    if isinstance(loss, Mapping):
        return loss["total"] if "total" in loss else sum(loss.values())
    return loss if isinstance(loss, Tensor) else sum(loss)


def _row_losses(loss: Any, count: int) -> Tensor | None:
    """Return each sample's mean loss, or ``None`` if ``loss`` has been averaged over the samples."""
    total = _total(loss)
    return total.reshape(count, -1).mean(1) if total.ndim and len(total) % count == 0 else None


def _choose(losses: Tensor, keep: float, generator: torch.Generator | None) -> Tensor:
    """Draw rows without replacement. The odds depend on rank alone, so ranks are drawn on the host and never read."""
    count = len(losses)
    log_odds = (torch.arange(count, device="cpu") + 0.5).log() * (1 / keep - 1)
    gumbel = -torch.empty(count, device="cpu").exponential_(generator=generator).log()
    ranks = (log_odds + gumbel).topk(max(int(count * keep + 1e-9), 1)).indices
    return losses.argsort(stable=True)[ranks.to(losses.device, non_blocking=True)].sort().values


def _shrink(images: Tensor, scale_factor: float) -> Tensor:
    if scale_factor == 1:
        return images
    check_images("SelectiveBackprop with a scale_factor", images, clips=True)
    height, width = (max(int(side * scale_factor), 1) for side in images.shape[-2:])
    return resize_bilinear(images, (height, width))


def _check_schedule(start: float, end: float, interrupt: int) -> None:
    if not 0 <= start <= end <= 1:
        raise ValueError(f"start and end must be fractions of the run, in that order, not {start} and {end}.")
    if not isinstance(interrupt, int) or interrupt < 0 or interrupt == 1:
        raise ValueError(f"interrupt must be 0 (never) or a whole number from 2 on, not {interrupt}.")


def _check_selection(keep: float, scale_factor: float) -> None:
    if not (0 < keep <= 1 and 0 < scale_factor <= 1):
        raise ValueError(f"keep and scale_factor must be above 0 and at most 1, not {keep} and {scale_factor}.")
