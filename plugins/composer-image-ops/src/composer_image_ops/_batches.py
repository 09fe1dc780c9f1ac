"""Questions about batches of images, and operations that keep their type and memory format."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from composer_core.batches import Key, get_field, tensors_in

_checked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check_images(method: str, images: Any, *, clips: bool = False) -> None:
    """Raise an error naming ``method`` unless ``images`` is ``(N, C, H, W)``, or with ``clips`` ``(N, C, T, H, W)``."""
    if not isinstance(images, Tensor):
        raise TypeError(f"{method} needs a tensor of images, not a {type(images).__name__}. Check input_key.")
    if images.ndim != 4 and not (clips and images.ndim == 5):
        shapes = "(N, C, H, W) or (N, C, T, H, W)" if clips else "(N, C, H, W)"
        raise ValueError(
            f"{method} needs images of shape {shapes}, not {tuple(images.shape)}. Check input_key, and give "
            "grey images a channel with unsqueeze(1)."
        )


def field_or_none(batch: Any, key: Key) -> Any:
    """Return a field that ``batch`` need not have, such as its labels."""
    try:
        return get_field(batch, key)
    except KeyError:
        return None


def has_images(batch: Any) -> bool:
    """Whether the first field of ``batch`` is a batch of images."""
    first = field_or_none(batch, 0)
    return isinstance(first, Tensor) and first.ndim == 4


def has_masks(batch: Any, images: Tensor) -> bool:
    """Whether ``batch`` holds masks of ``images``. A tensor just like them is taken for another view."""
    return any(
        is_mask_of(tensor, images) and (tensor.shape, tensor.dtype) != (images.shape, images.dtype)
        for tensor in tensors_in(batch)
    )


def count_views(batch: Any, images: Tensor) -> int:
    """Return how many tensors of ``batch`` have the shape and type of ``images``."""
    return sum((one.shape, one.dtype) == (images.shape, images.dtype) for one in tensors_in(batch))


def warn_of_other_views(method: Any, batch: Any, images: Tensor, cure: str, handled: Any = None) -> None:
    """Warn if ``method`` changes ``images`` and not another tensor of their shape. Only its first batch is looked at.

    Args:
        method: The algorithm.
        batch: The batch, before the change.
        images: Its field that the method changes.
        cure: What the user can do about it.
        handled: Another field that the method changes to match.
    """
    if id(method) in _checked:
        return
    _checked[id(method)] = method
    if images.ndim > 2 and count_views(batch, images) > 1 + count_views(handled, images):
        warnings.warn(
            f"{type(method).__name__} changes only the field at input_key, and the batch holds another view or target "
            f"of the same shape, which will no longer match it. {cure}",
            stacklevel=2,
        )


def pools_to_fixed_size(model: nn.Module) -> bool:
    """Whether ``model`` has adaptive pooling, the usual sign that it takes images of any size."""
    return any(isinstance(module, (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)) for module in model.modules())


def is_mask_of(target: Any, images: Tensor) -> bool:
    """Whether ``target`` holds a value for each pixel of a batch of images."""
    return isinstance(target, Tensor) and target.ndim >= 3 and target.shape[-2:] == images.shape[-2:]


def is_channels_last(images: Tensor) -> bool:
    """Whether the channels of each pixel are adjacent in memory. One channel counts if its stride says so."""
    return images.ndim == 4 and images.stride(1) == 1 and images.is_contiguous(memory_format=torch.channels_last)


def take_rows(batch: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of ``batch[rows]`` in the same memory format."""
    rows = rows.to(batch.device, non_blocking=rows.is_cpu)
    if is_channels_last(batch):  # seen as NHWC each sample is one block, which is copied at once
        return batch.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return batch.index_select(0, rows)


def in_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return freshly computed ``values`` as ``dtype``, rounding them in place if it holds integers."""
    return values.to(dtype) if dtype.is_floating_point or values.dtype == dtype else values.round_().to(dtype)
