"""Choose the byte sketch for a training set, by trying a few on a sample of it.

The choice affects speed only. A narrow sketch screens faster but lets more rows through.
"""

from collections.abc import Iterator

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.knn.exact import Nearest, Space, points_of
from shardscore.workers.models.knn.screens.candidates import Candidates, make_probes
from shardscore.workers.models.knn.screens.flat import FlatScreen, pack, scan
from shardscore.workers.models.knn.screens.frame import FLOOR, Frame
from shardscore.workers.models.knn.screens.microkernel import BYTE_DOT, BYTE_L1, BYTES_A_CYCLE, TILE
from shardscore.workers.models.knn.screens.sketch import MOST_BYTES, Sketch, padded

_FIT_ROWS, _TRIAL_ROWS, _TRIAL_QUERIES = 1536, 1536, 96
_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
_MOST_GROUPED_FEATURES = 4096  # Grouping needs a features-by-features matrix.


def plan_sketch(
    space: Space, frame: Frame, rows: Array, k: int, resources: Resources
) -> Sketch | None:
    """The cheapest byte sketch, or None if screening in float32 would be cheaper still."""
    size = _FIT_ROWS + _TRIAL_ROWS + _TRIAL_QUERIES
    sample = np.random.default_rng(0).choice(rows, min(size, len(rows)), replace=False)
    fit, trial, queries = np.split(sample, [_FIT_ROWS, _FIT_ROWS + _TRIAL_ROWS])
    features = space.data.shape[1]
    coordinates, norms = frame.coordinates(points_of(space, fit), features)
    typical = norms <= 4 * np.sort(norms)[len(norms) * 9 // 10]
    sketches = (_l2_sketches if space.squared else _l1_sketches)(frame, coordinates[typical])
    if len(rows) < size:
        return next(sketches, None)
    points = points_of(space, queries)
    radius = _expected_radius(space, frame, trial, queries, k * len(trial) / len(rows), resources)

    def cycles(sketch: Sketch, passed: float) -> float:
        """For each pair of a query and a training row, if such a share of them passes."""
        # Early stages measure rows that later ones displace, and more so for a small k.
        measuring = (1 + 8 / k**0.6) * (150 + features * max(0.7, space.data.itemsize / 3))
        projecting = 0 if sketch.projection is None else features * sketch.width / 8 / len(rows)
        return float(sketch.row_bytes / BYTES_A_CYCLE + passed * measuring + projecting)

    def cost(sketch: Sketch) -> float:
        found = Candidates.empty(len(queries), len(trial) + TILE)
        block = pack(space, sketch, trial, Resources(threads=1))
        scan(sketch, block, 0, make_probes(sketch, points, radius), found)
        return cycles(sketch, float(np.minimum(found.counts / len(trial), 0.1).mean()))

    options = list(sketches)
    costs = resources.map(cost, options)
    floats = cycles(Sketch.floats(frame), k / len(rows))
    return options[int(np.argmin(costs))] if options and min(costs) < floats else None


def _expected_radius(
    space: Space, frame: Frame, trial: Array, queries: Array, rank: float, resources: Resources
) -> Array:
    """Each query's distance at a fractional rank among the trial rows, by a power law."""
    known = int(np.clip(rank, 2, len(trial) // 8))
    nearest = Nearest.empty(len(queries), 8 * known)
    screen = FlatScreen(
        space, Sketch.floats(frame), trial, resources, room_bytes=2**26, last_resort=True
    )
    lengths = space.lengths[queries] if space.unit else space.lengths
    data = space.data[queries]
    data.flags.writeable = False
    screen.search(space._replace(data=data, lengths=lengths), np.arange(len(queries)), nearest)
    near, far = nearest.distances[:, known - 1], nearest.distances[:, -1]
    growth = np.median(np.log(far + 1e-300) - np.log(near + 1e-300)) / np.log(8)
    return np.asarray(near * (rank / known) ** growth)


def _l2_sketches(frame: Frame, sample: Array) -> Iterator[Sketch]:
    features = sample.shape[1]
    if features <= MOST_BYTES:
        yield Sketch(frame, BYTE_DOT)
    if features <= 1024:
        yield Sketch(frame, BYTE_DOT, _mixer(features, padded(features)))
    widths = [width for width in _WIDTHS if width <= min(features * 0.7, max(192, features / 4))]
    if widths:
        components = _principal_components(sample, widths[-1])
        for width in widths:
            yield Sketch(frame, BYTE_DOT, components[:, :width] @ _mixer(width, width))


def _mixer(inputs: int, outputs: int) -> Array:
    """Orthonormal rows (a cosine transform with random signs) that even out the columns' ranges."""
    middles = np.arange(outputs) + 0.5
    matrix = np.cos(np.outer(middles[:inputs], middles) * (np.pi / outputs)) * np.sqrt(2 / outputs)
    signs = np.random.default_rng(0).choice([-1, 1], (inputs, 1))
    return np.asarray(matrix * signs, np.float32)


def _principal_components(sample: Array, count: int) -> Array:
    """Orthonormal columns near the leading components, by one round of subspace iteration."""
    sample = sample / (np.abs(sample).max() + np.float32(FLOOR))
    basis, _ = np.linalg.qr(sample.T @ (sample @ np.resize(sample, (count, sample.shape[1])).T))
    projected = sample @ basis
    _, rotation = np.linalg.eigh(projected.T @ projected)
    return np.asarray(basis @ rotation[:, ::-1])


def _l1_sketches(frame: Frame, sample: Array) -> Iterator[Sketch]:
    features = sample.shape[1]
    if features <= MOST_BYTES:
        yield _on_grid(frame, None, np.pad(sample, ((0, 0), (0, padded(features) - features))))
    if features > _MOST_GROUPED_FEATURES:
        return
    groups, columns, means = np.arange(features), sample.T.copy(), sample.mean(axis=0)
    columns -= columns.mean(axis=1, keepdims=True)
    moments = columns @ columns.T
    while (width := len(columns) * 4 // 5 // 16 * 16) >= max(16, features / 32, len(columns) / 2):
        kept, merged = _closest_pairs(columns, moments, len(columns) - width)
        others = np.delete(np.arange(len(columns)), merged)
        numbers = np.searchsorted(others, np.arange(len(columns)))
        numbers[merged] = numbers[kept]
        for matrix in (columns, moments, moments.T):
            matrix[kept] += matrix[merged]
        groups, columns, moments = numbers[groups], columns[others], moments[others][:, others]
        if width <= max(256, features / 3):
            members = np.eye(width, dtype=np.float32)[groups]
            yield _on_grid(frame, members, columns.T + means @ members)


def _closest_pairs(columns: Array, moments: Array, count: int) -> tuple[Array, Array]:
    """The pairs of columns that lose least of their mean absolute size when they are added."""
    size = np.abs(columns).mean(axis=1)
    gain = size / np.sqrt(np.diag(moments) + np.float32(FLOOR))
    loss = 2 * moments * gain * gain[:, None] + np.add.outer(size * size, size * size)
    loss = np.add.outer(size, size) - np.sqrt(np.maximum(loss, 0))
    np.fill_diagonal(loss, np.inf)
    pairs: list[tuple[float, int, int]] = []
    taken = np.zeros(len(size), np.float32)
    for column in np.argsort(loss.min(axis=1)).tolist():
        if not taken[column] and len(pairs) < min(len(size) // 2, count * 1.3):
            partner = int((loss[column] + taken).argmin())
            taken[column] = taken[partner] = np.inf
            pairs.append((loss[column, partner], column, partner))
    _, kept, merged = map(np.array, zip(*sorted(pairs)[:count], strict=True))
    return kept, merged


def _on_grid(frame: Frame, projection: Array | None, values: Array) -> Sketch:
    low, high = values.min(axis=0), values.max(axis=0)
    step = float(np.float32(max(float((high - low).max()) / 255, FLOOR)))
    return Sketch(frame, BYTE_L1, projection, low=(low + high) / 2 - 127.5 * step, step=step)
