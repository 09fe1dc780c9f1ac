"""What the image methods share."""

from composer_image_ops._augment import (
    AugmentationSet,
    apply_chains,
    check_severity,
    operations_in,
    refuse_masks,
    unit_range,
)
from composer_image_ops._batches import (
    check_images,
    field_or_none,
    has_images,
    has_masks,
    in_dtype,
    is_channels_last,
    is_mask_of,
    pools_to_fixed_size,
    take_rows,
    warn_of_other_views,
)
from composer_image_ops._forms import ImageLike, as_batch
from composer_image_ops._pictures import distort_picture, grey_or_rgb
from composer_image_ops._random import box_starts, host_random, random_pairing, side_in_pixels
from composer_image_ops._resample import resize_bilinear, resize_nearest, take_grid

__all__ = [
    "AugmentationSet",
    "ImageLike",
    "apply_chains",
    "as_batch",
    "box_starts",
    "check_images",
    "check_severity",
    "distort_picture",
    "field_or_none",
    "grey_or_rgb",
    "has_images",
    "has_masks",
    "host_random",
    "in_dtype",
    "is_channels_last",
    "is_mask_of",
    "operations_in",
    "pools_to_fixed_size",
    "random_pairing",
    "refuse_masks",
    "resize_bilinear",
    "resize_nearest",
    "side_in_pixels",
    "take_grid",
    "take_rows",
    "unit_range",
    "warn_of_other_views",
]
