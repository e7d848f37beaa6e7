"""Pictures kept in a column: as encoded bytes, as paths, or in Hugging Face's struct of both."""

import io
import os
import warnings
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.storage.readers import pictures
from shardscore.storage.readers.files import file_at
from shardscore.storage.readers.source import MOST_FEATURES, Matrix, Problems, Request

if TYPE_CHECKING:
    from shardscore.storage.readers.formats.tables import Table

Cell = bytes | str | None


def holds_pictures(column: pa.Array) -> bool:
    if pa.types.is_struct(column.type) and "bytes" in column.type.names:
        column = pc.struct_field(column, "bytes")
        return holds_pictures(column) or column.type == pa.null()
    return column.type in (pa.binary(), pa.large_binary(), pa.binary_view())


def holds_paths(column: pa.Array) -> bool:
    """Whether most of the column's first cells are the names of picture files."""
    if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return False
    cells = [cell.strip() for cell in column.slice(0, pictures.SAMPLE_PICTURES).to_pylist() if cell]
    return 2 * sum(map(pictures.is_picture_name, cells)) > len(cells)


def picture_shape(
    sample: pa.Array, name: str, table: "Table", request: Request
) -> list[int] | None:
    """The shape in which the column's pictures are read, or None if it holds none."""
    cells = _cells(sample.slice(0, pictures.SAMPLE_PICTURES))
    like, width = request.like, None
    if like:
        width = like.width if len(like.features) == 1 else dict(like.features).get(name)
    where, load = _where(name, table), partial(_load, table)
    shape, doubts = pictures.settle_shape(cells, load, where, width, request)
    table.doubts.extend(doubts)
    if paths := [cell for cell in cells if isinstance(cell, str)]:
        table.obstacle = f"its column {name!r} points to other files"
        if shape is None:
            raise InputError(
                f"There are no pictures at the paths in {where}, such as {paths[0]!r}. Paths "
                "start from the table's folder, or else from the current one."
            )
    return shape


def decode_column(
    column: pa.Array,
    name: str,
    shape: list[int],
    table: "Table",
    request: Request,
    problems: Problems,
) -> Matrix:
    return pictures.decode_pictures(
        _cells(column),
        partial(_load, table),
        shape,
        request,
        problems,
        where=_where(name, table),
        place=f" in column {name!r}",
    )


def _where(name: str, table: "Table") -> str:
    return f"column {name!r} of {table.name}"


def _cells(column: pa.Array) -> list[Cell]:
    cells = column.to_pylist()
    if pa.types.is_struct(column.type):
        return [cell and (cell["bytes"] or cell.get("path")) for cell in cells]
    return [cell if isinstance(cell, bytes | str) else None for cell in cells]


def _load(table: "Table", cell: Cell) -> bytes | None:
    if not isinstance(cell, str):
        return cell
    if not pictures.is_picture_name(path := cell.strip()) or "\0" in path:
        return None
    beside_table = path if "://" in path else os.path.join(os.path.dirname(table.name), path)
    file = file_at(beside_table) or file_at(path)
    return file.read() if file else None


# The rest goes once the table readers call the functions above.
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
