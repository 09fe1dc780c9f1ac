"""Finding and decoding image files, and the DataLoader that serves them."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils import data

from composer_core import dist
from composer_data_vision._checks import MOST_PIXELS, check_count, corrupt
from composer_data_vision._walking import files_under, names_under

# Pillow also opens icons, drawings, video and scientific containers. Beside a data set's images, those are strays.
_NOT_PHOTOS = ("BUFR", "CUR", "EPS", "FLI", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF")


def image_extensions() -> set[str]:
    """Return the extensions, without the dot, of the images that this Pillow and its plugins read."""
    formats = Image.registered_extensions().items()
    return {"mpo"} | {suffix[1:] for suffix, name in formats if name in Image.OPEN and name not in _NOT_PHOTOS}


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def images_under(folder: Path) -> list[str]:
    """Return the path of each image at any depth."""
    readable = image_extensions()
    return [path for path in files_under(folder) if suffix_of(path) in readable]


def has_image(folder: Path) -> bool:
    readable = image_extensions()
    return any(suffix_of(name) in readable for name in names_under(folder))


def read_image(path: str | Path, layout: str, contents: bytes | None = None) -> Image.Image:
    """Decode a file as it is stored. With ``contents``, ``path`` only names it."""
    try:
        with Image.open(path if contents is None else io.BytesIO(contents)) as image:
            if image.width * image.height > MOST_PIXELS:  # known from the header, before anything is decoded
                raise Image.DecompressionBombError
            image.load()
            return image
    except Image.DecompressionBombError as error:
        raise _too_large(path) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise corrupt(path, "it is empty" if contents == b"" else error, layout) from error


def _too_large(path: str | Path) -> ValueError:
    limit = min(2 * (Image.MAX_IMAGE_PIXELS or MOST_PIXELS), MOST_PIXELS)  # Pillow refuses at twice its setting
    more = f" Setting PIL.Image.MAX_IMAGE_PIXELS = None raises the limit to {MOST_PIXELS:,}." * (limit < MOST_PIXELS)
    return ValueError(f"{path} has more than the limit of {limit:,} pixels. Shrink it, or cut it into tiles.{more}")


def read_rgb(path: str | Path, layout: str, contents: bytes | None = None, *, upright: bool = False) -> Image.Image:
    """Decode a file into 8-bit RGB without transparency, and with ``upright`` turn it as its camera recorded."""
    image = read_image(path, layout, contents)
    if upright:
        with contextlib.suppress(Exception):  # damaged EXIF raises errors of many kinds, and the pixels are sound
            ImageOps.exif_transpose(image, in_place=True)
    try:
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 0..255
            image = _eight_bit(image)
        elif image.mode == "P":  # Pillow warns of a palette's transparency on the direct route
            image = image.convert("RGBA")
        return image if image.mode == "RGB" else image.convert("RGB")
    except ValueError as error:
        raise corrupt(path, error, "8-bit or unsigned 16-bit pixels, floats in [0, 1] or integers to 255") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale by the type alone. A scale guessed from each image's values would turn dark images bright."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray((values >> 8).astype(np.uint8))
    scaled = np.round(values * 255) if image.mode == "F" else values
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise ValueError(f"its {values.dtype} pixels run from {values.min():g} to {values.max():g}, on no known scale")
    return Image.fromarray(scaled.astype(np.uint8))


def center_square(image: Image.Image, size: int, share: float = 1.0) -> Image.Image:
    """Return the central square, whose side is ``share`` of the shorter one, resized to ``size``."""
    side = min(image.size) * share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))


def pixels(image: Image.Image) -> Tensor:
    """Return an RGB image as uint8 ``(3, H, W)``."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def data_loader(
    dataset: data.Dataset[Any],
    *,
    training: bool,
    batch_size: int,
    shuffle: bool | None,
    drop_last: bool,
    num_workers: int | None,
    collate: Callable[[Any], Any] | None = None,
) -> data.DataLoader[Any]:
    """Return an ordinary DataLoader, which the Trainer shards, seeds and seeks."""
    workers = _spare_cores() if num_workers is None else check_count("num_workers", num_workers, least=0)
    return data.DataLoader(
        dataset,
        batch_size=check_count("batch_size", batch_size),
        shuffle=training if shuffle is None else shuffle,
        drop_last=drop_last and training,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=collate,
    )


def _spare_cores() -> int:
    """With a GPU the host's cores are free to decode. Without one they are busy training."""
    if not torch.cuda.is_available():
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(8, cores // dist.get_local_world_size())
