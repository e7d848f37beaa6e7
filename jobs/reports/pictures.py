"""The parts of the page that show the data itself: pictures, and a scatter plot."""

import base64
import io
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from shardscore.array_type import Array
from shardscore.jobs.job import Job
from shardscore.jobs.reports.charts import BAD, Axis, Chart
from shardscore.jobs.results.shard_result import prediction_column, true_classes
from shardscore.storage.arrays import map_array
from shardscore.storage.columns import to_numpy
from shardscore.storage.shards import read_shard, read_table

_THUMBNAIL, _GRID = 64, 24
_TRAINING_POINTS, _TEST_POINTS = 1500, 400


def png(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def heat_map(confusion: list[list[int]]) -> str:
    """Each row's shares, shrunk by taking maxima so that one bad pair stays visible."""
    counts = np.array(confusion, np.float32)
    shares = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    starts = np.arange(0, len(shares), -(-len(shares) // 250))
    shares = np.maximum.reduceat(np.maximum.reduceat(shares, starts), starts, axis=1)
    ink = np.where(np.eye(len(shares))[..., None], (37, 99, 235), (220, 38, 38))
    return png(Image.fromarray((255 + shares[..., None] * (ink - 255)).astype(np.uint8)))


class Rows:
    """A job's stored rows, read as they are needed."""

    def __init__(self, job: Job) -> None:
        self._job, self._manifest = job, job.manifest
        self._shard = lru_cache(maxsize=2)(self._read_shard)
        self._shape = self._picture_shape()
        self._training = self._labels = self._positions = None
        stored = self._manifest.model.training
        if stored and (self._shape or self._manifest.model.layout.width == 2):
            self._training, self._labels = (
                map_array(job.store, a) for a in (stored.features, stored.labels)
            )
            self._positions = map_array(job.store, stored.positions) if stored.positions else None

    def _read_shard(self, index: int) -> tuple[Array, Any]:
        return read_shard(self._job.store, self._job.shard_path(self._manifest.test.attempt, index))

    def _picture_shape(self) -> tuple[int, ...] | None:
        """The stated shape, or a square if the values look like one's pixels."""
        layouts = self._manifest.test.layout, self._manifest.model.layout
        width = layouts[0].width
        for shape in (layout.image_shape for layout in layouts):
            if shape and math.prod(shape) == width and len(shape) <= 3:
                return tuple(shape) if len(shape) == 2 or {shape[0], shape[2]} & {1, 3, 4} else None
        if (side := math.isqrt(width)) < 8 or side * side != width:
            return None
        some = self._shard(0)[0][:200].astype(np.float64)
        if not 0 <= some.min() < some.max() <= 255:
            return None
        grids = some.reshape(-1, side, side)
        near, far = (np.abs(grids - np.roll(grids, by, axis=1)).mean() for by in (1, side // 2))
        return (side, side) if near < 0.85 * far else None

    def _picture(self, values: Array) -> str | None:
        if self._shape is None:
            return None
        pixels = values.reshape(self._shape).astype(np.float64)
        if pixels.ndim == 3:
            pixels = pixels if pixels.shape[2] in (1, 3, 4) else pixels.transpose(1, 2, 0)
            pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
        pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
        image = Image.fromarray(pixels.astype(np.uint8))
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        return png(image)

    def illustrate(self, mistakes: list[dict[str, Any]]) -> None:
        """Add a `picture` to each mistake and to each of its neighbours."""
        for mistake in sorted(mistakes if self._shape else (), key=lambda entry: entry["shard"]):
            features, table = self._shard(mistake["shard"])
            place = np.searchsorted(to_numpy(table["row"]), mistake["row"])
            mistake["picture"] = self._picture(features[place])
            for neighbour in mistake["neighbours"]:
                place = neighbour["row"]
                if self._positions is not None:
                    place = np.searchsorted(self._positions, place)
                if self._training is not None:
                    neighbour["picture"] = self._picture(self._training[place])

    def _scored(self, most: int) -> Iterator[tuple[Array, int, int]]:
        """The features, true class and predicted class of rows from across the test set."""
        shards = self._manifest.test.shards
        count = min(shards, max(3, most * shards // self._manifest.test.rows))
        for index in np.linspace(0, shards - 1, count, dtype=int).tolist():
            features, result = (
                self._shard(index)[0],
                read_table(self._job.store, self._job.result_path(index))[0],
            )
            truth, guesses = (
                true_classes(self._manifest, result),
                to_numpy(result[prediction_column(0)]),
            )
            rows = np.arange(len(result))
            if "reason" in result.column_names:
                rows = rows[to_numpy(result["reason"].is_null())]
            for row in rows[:: max(1, len(rows) * count // most)][: -(-most // count)]:
                yield features[row], int(truth[row]), int(guesses[row])

    def grid(self) -> list[dict[str, Any]]:
        names = [*self._manifest.classes, None]
        return [
            {"picture": self._picture(row), "label": names[true], "prediction": names[guess]}
            | {"wrong": true not in (-1, guess)}
            for row, true, guess in (self._scored(_GRID) if self._shape else ())
        ]

    def scatter(self) -> Chart | None:
        layout, classes = self._manifest.model.layout, self._manifest.classes
        if layout.width != 2:
            return None
        known = []
        if self._training is not None and self._labels is not None:
            step = -(-len(self._training) // _TRAINING_POINTS)
            known = list(
                zip(self._training[::step].tolist(), self._labels[::step].tolist(), strict=True)
            )
        tested = [(row.tolist(), true, guess) for row, true, guess in self._scored(_TEST_POINTS)]
        if not (points := [entry[0] for entry in (*known, *tested)]):
            return None
        titles = [name for name, _ in layout.features] if len(layout.features) == 2 else ["", ""]
        axes = (Axis(titles[at] or f"feature {at}", (p[at] for p in points)) for at in (0, 1))
        chart = Chart("Training rows (small) and test rows by prediction (red ring: wrong)", *axes)
        for index in sorted({label for _, label in known} | {guess for _, _, guess in tested}):
            chart.colour(str(classes[index]))
        for point, label in known:
            chart.dot(point, chart.colour(str(classes[label])), 2, opacity=0.45)
        for point, true, guess in tested:
            ring, radius = "#111827" if true in (-1, guess) else BAD, 5 if len(tested) < 50 else 2.8
            chart.dot(point, chart.colour(str(classes[guess])), radius, ring=ring)
        return chart
