"""Normalising images as a model's pretrained weights expect."""

from typing import Any

import numpy as np

from composer_data_vision._augment import IMAGENET_MEAN, IMAGENET_STD, Normalize
from composer_data_vision._checks import warn

_CURE = "Give image_folder, packed_images or webdataset that mean and std, unless a checkpoint was trained with these."


def suited_to(model: Any, normalize: Normalize, data_version: int) -> Normalize:
    """Return the normalisation for a run: the model's in place of a default, if it asks for that. Else compare them."""
    own = normalize.original or normalize
    wanted = getattr(model, "input_statistics", None)
    if wanted and getattr(model, "sets_input_statistics", False) and data_version > 1 and len(wanted[0]) in (1, 3):
        mean = wanted[0] if own.mean is IMAGENET_MEAN else own.mean
        std = wanted[1] if own.std is IMAGENET_STD else own.std
        normalize = Normalize(mean, std, channels=3)
        normalize.original = own
    else:
        normalize = own
    compare(model, normalize, 3, tolerance=0.005, cure=_CURE)
    return normalize


def compare(model: Any, normalize: Normalize, channels: int, tolerance: float, cure: str) -> None:
    """Warn if the model's weights were trained on images of so many channels that were normalised otherwise."""
    wanted = getattr(model, "input_statistics", None)
    if not wanted or len(wanted[0]) != channels:
        return
    pairs = zip((normalize.mean, normalize.std), wanted, strict=True)
    if not all(np.allclose(np.ravel(used), expected, rtol=0, atol=tolerance) for used, expected in pairs):
        warn(
            f"The model's pretrained weights expect mean={wanted[0]} and std={wanted[1]}, and the images are "
            f"normalised with mean={normalize.mean} and std={normalize.std}. {cure}"
        )
