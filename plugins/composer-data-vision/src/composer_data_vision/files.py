"""Finding and reading image files as ``image_folder`` does, for packages that make loaders of their own."""

import os
from pathlib import Path

from PIL import Image

from composer_data_vision._files import images_under, read_rgb
from composer_data_vision._folder import ImageFolders

__all__ = ["class_folder_splits", "images_under", "read_photo"]


def read_photo(path: str | os.PathLike[str]) -> Image.Image:
    """Return a file as 8-bit RGB, turned as its EXIF tag says. Raise ``ValueError`` if it cannot be read."""
    return read_rgb(Path(path), "an image that Pillow reads", upright=True)


def class_folder_splits(root: str | os.PathLike[str]) -> dict[str, list[tuple[str, str]]]:
    """Return the path and class of each image, for those of ``'train'``, ``'val'`` and ``'test'`` that have labels."""
    folders = ImageFolders(root)
    listings = {split: folders.listing_of(split).items for split in folders.splits}
    return {split: [(path, folders.classes[label]) for path, label in items] for split, items in listings.items()}
