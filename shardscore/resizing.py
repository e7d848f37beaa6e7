"""The one way in which pictures that are held as arrays are resized."""

import numpy as np

from shardscore.array_type import Array


def resize_pixels(rows: Array, size: tuple[int, int]) -> Array:
    """Pictures held as an array (rows, height, width, and perhaps channels), at another size."""
    from PIL import Image

    planes = np.moveaxis(rows.reshape(*rows.shape[:3], -1), 3, 1)
    planes = planes.astype(np.uint8 if rows.dtype == np.uint8 else np.float32)
    resized = np.empty((*planes.shape[:2], *size), planes.dtype)
    for at in np.ndindex(planes.shape[:2]):
        resized[at] = Image.fromarray(planes[at]).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.moveaxis(resized, 1, 3)
