"""A confusion matrix with too many classes for a table."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardscore.jobs.reports.pictures import png
from shardscore.jobs.reports.text import printable
from shardscore.storage.schema import Label

_MOST_CELLS, _MOST_NAMES, _NAME_LENGTH = 250, 64, 20
_LINE_PIXELS, _LETTER_PIXELS = 14, 6.5
_BLUE, _RED = (37, 99, 235), (220, 38, 38)


class HeatMap(NamedTuple):
    picture: str
    side: int
    margin: int
    """Both in pixels. The margin, to the left and above, holds the names."""
    names: list[tuple[float, str]]
    """Every class's name, or evenly spaced ones, each with its distance along an axis."""


def heat_map(confusion: list[list[int]], classes: list[Label]) -> HeatMap:
    """Each row's shares, shrunk by taking maxima so that one bad pair stays visible."""
    counts, classes_in_cell = np.array(confusion, np.float32), math.ceil(len(classes) / _MOST_CELLS)
    shares = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    starts = np.arange(0, len(shares), classes_in_cell)
    shares = np.maximum.reduceat(np.maximum.reduceat(shares, starts), starts, axis=1)
    ink = np.where(np.eye(len(shares))[..., None], _BLUE, _RED)
    picture = png(Image.fromarray((255 + shares[..., None] * (ink - 255)).astype(np.uint8)))
    named = range(0, len(classes), math.ceil(len(classes) / _MOST_NAMES))
    side = _LINE_PIXELS * (len(named) + 1)
    class_pixels = side / (len(starts) * classes_in_cell)
    names = [
        (round((at + 0.5) * class_pixels, 1), printable(classes[at], _NAME_LENGTH)) for at in named
    ]
    margin = 10 + round(_LETTER_PIXELS * max(len(name) for _, name in names))
    return HeatMap(picture, side, margin, names)
