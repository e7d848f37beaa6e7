"""Pictures kept in a column as encoded bytes, alone or in Hugging Face's struct."""

import io
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.storage.readers.source import MOST_FEATURES, Matrix, Problems

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_TOO_LARGE = "image too large"


def image_bytes(column: pa.Array) -> pa.Array | None:
    """The column's encoded pictures, if it is of a type that can hold them."""
    if pa.types.is_struct(column.type) and "bytes" in column.type.names:
        column = pc.struct_field(column, "bytes")
    return column if column.type in (pa.binary(), pa.large_binary(), pa.binary_view()) else None


def _decode(content: bytes | None, channels: int | None) -> Matrix | str:
    """The pixels, or why there are none. Grey pictures in a colour set are made colour."""
    from PIL import Image

    if not content:
        return "missing image"
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MOST_FEATURES:
            return _TOO_LARGE
        if image.mode == "1":
            image = image.convert("L")
        if image.mode in ("P", "CMYK", "YCbCr") or (image.mode == "L" and channels == 3):
            image = image.convert("RGB")
        return np.asarray(image)
    except Image.DecompressionBombError:
        return _TOO_LARGE
    except Exception:  # Pillow's decoders raise many unrelated types.
        return "broken image"


def usual_shape(sample: pa.Array, where: str) -> list[int] | None:
    """The commonest size in a sample, in colour if any picture is; None if it holds no pictures."""
    decoded = [_decode(content, None) for content in sample.slice(0, 100).to_pylist()]
    shapes = [pixels.shape for pixels in decoded if not isinstance(pixels, str)]
    if not shapes:
        if _TOO_LARGE in decoded:
            raise InputError(f"{where} has images over {MOST_FEATURES:,} pixels. Resize them.")
        return None
    shape = Counter(shapes).most_common(1)[0][0]
    return list((*shape, 3) if (*shape, 3) in shapes else shape)


def decode_images(column: pa.Array, name: str, shape: list[int], problems: Problems) -> Matrix:
    pixels = np.zeros((len(column), *shape), np.uint8)
    for row, content in enumerate(column.to_pylist()):
        image = _decode(content, shape[2] if len(shape) == 3 else 1)
        if isinstance(image, str):
            problems.setdefault(row, f"{image} in column {name!r}")
        elif list(image.shape) != shape:
            size = "x".join(map(str, shape))
            problems.setdefault(row, f"image in column {name!r} is not {size}")
        else:
            pixels = pixels.astype(np.promote_types(pixels.dtype, image.dtype), copy=False)
            pixels[row] = image
    return pixels.reshape(len(column), -1)
