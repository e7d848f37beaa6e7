"""Projections that keep as much as they can of the distances within a sample of coordinates."""

from functools import cache

import numpy as np

from shardscore.array_type import Array
from shardscore.models.knn.screens.centring import FLOOR
from shardscore.models.knn.screens.sketch import Level

_MOST_PAIRED = 1024  # Pairing columns needs a columns-by-columns matrix.
_GRID_ROWS = 256


@cache
def mixer(width: int) -> Array:
    """A rotation (a cosine transform with random signs) that evens out the columns' ranges."""
    middles = np.arange(width) + 0.5
    matrix = np.cos(np.outer(middles, middles) * (np.pi / width)) * np.sqrt(2 / width)
    signs = np.random.default_rng(0).choice([-1, 1], (width, 1))
    return np.asarray(matrix * signs, np.float32)


def principal_components(sample: Array, count: int) -> Array:
    """Orthonormal columns near the leading components, by one round of subspace iteration."""
    sample = sample / (np.abs(sample).max() + np.float32(FLOOR))
    start = np.resize(sample, (count, sample.shape[1]))
    basis = _orthonormal(sample.T @ (sample @ start.T))
    projected = sample @ basis
    _, rotation = np.linalg.eigh(projected.T @ projected)
    return np.asarray(basis @ rotation[:, ::-1])


def _orthonormal(columns: Array) -> Array:
    """Columns with the same span, by Cholesky's method, which is several times quicker than QR."""
    lengths = np.linalg.norm(columns, axis=0).astype(np.float64) + FLOOR
    # A little noise makes the columns independent.
    noise = np.random.default_rng(0).random(columns.shape, np.float32) - 0.5
    unit = columns / lengths + noise * np.float32(1e-4 / len(columns) ** 0.5)
    try:
        triangle = np.linalg.cholesky(unit.T @ unit)
    except np.linalg.LinAlgError:
        return np.asarray(np.linalg.qr(unit)[0], np.float32)
    return np.asarray(unit @ np.linalg.inv(triangle).T, np.float32)


def column_groups(sample: Array, widths: list[int]) -> dict[int, Array]:
    """For each width, a 0-or-1 matrix that adds up correlated columns. Narrower ones nest."""
    features = sample.shape[1]
    adjacent = -(-features // _MOST_PAIRED)
    groups = np.arange(features) // adjacent
    columns = sample.T.copy()
    if adjacent > 1:
        columns = np.add.reduceat(columns, range(0, features, adjacent))
    columns -= columns.mean(axis=1, keepdims=True)
    moments = columns @ columns.T
    members = {}
    for width in sorted(widths, reverse=True):
        while len(columns) > width:
            count = min(len(columns) - width, -(-len(columns) // 4))
            kept, merged = _closest_pairs(columns, moments, count)
            others = np.delete(np.arange(len(columns)), merged)
            numbers = np.searchsorted(others, np.arange(len(columns)))
            numbers[merged] = numbers[kept]
            for matrix in (columns, moments, moments.T):
                matrix[kept] += matrix[merged]
            groups = numbers[groups]
            columns = columns[others]
            moments = moments[others][:, others]
        members[width] = np.eye(width, dtype=np.float32)[groups]
    return members


def _closest_pairs(columns: Array, moments: Array, count: int) -> tuple[Array, Array]:
    """The pairs of columns that lose least of their mean absolute size when they are added."""
    size = np.abs(columns).mean(axis=1)
    gain = size / np.sqrt(np.abs(np.diag(moments)) + np.float32(FLOOR))
    loss = 2 * moments * gain * gain[:, None] + np.add.outer(size * size, size * size)
    loss = np.nan_to_num(np.add.outer(size, size) - np.sqrt(np.maximum(loss, 0)), copy=False)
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


def on_grid(sample: Array, projection: Array | None) -> Level:
    """A level for L1. Its step balances rounding against the values that fall off the grid."""
    values = sample[:_GRID_ROWS] if projection is None else sample[:_GRID_ROWS] @ projection
    values = np.sort(values, axis=0)
    least = values[0]
    median = values[len(values) // 2]
    greatest = values[-1]
    step = np.float32(max(float((greatest - least).max()) / 255, FLOOR))
    best = np.inf, Level()
    while True:
        # The median is on the grid, so that the commonest value of sparse data is not rounded.
        below = np.minimum(
            (median - least) / step, np.maximum(128, 255 - (greatest - median) / step)
        )
        spare = np.maximum(0, 255 - (greatest - least) / step) * (median > least)
        low = median - np.rint(below + spare / 2) * step
        codes = (values - low) / step
        loss = float(np.abs(codes - np.rint(codes).clip(0, 255)).mean() * step)
        if not loss < 0.9 * best[0] or step < FLOOR:
            return best[1] if best[1].low is not None else Level(projection, low, float(step))
        best = (loss, Level(projection, low, float(step)))
        step = step / 2
