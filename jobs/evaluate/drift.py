"""How far a job's outputs have moved from a baseline's. This needs no labels."""

import math
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.evaluate.ranking import Ranking
from shardscore.jobs.labels import match_classes
from shardscore.jobs.reports.schema import Drift, Shift
from shardscore.jobs.reports.text import printable
from shardscore.jobs.results.facts import Results
from shardscore.jobs.results.shard_result import prediction_column, split_rejected
from shardscore.storage.columns import to_numpy

FALSE_ALARM_RATE = 0.001
"""For all the measures together. It is low because one baseline serves many runs, so a baseline
that is a little unusual raises the rate for them all."""

_SHUFFLES = 9999
_MOST_TESTED_CLASSES = 250
_MOST_SHUFFLED_ROWS = 10**8


class _Difference(NamedTuple):
    distance: float
    p_value: float
    change: str


def measure_drift(baseline: Results, results: Results, limit: float) -> Drift:
    """Each measure that both jobs have. One trips if it is significant and over the limit."""
    shared, found = set(baseline.facts.columns) & set(results.facts.columns), {}
    before, now = baseline.job.spec, results.job.spec
    if (before.distance, before.scaling) != (now.distance, now.scaling):
        shared.discard("nearest_distance")  # The distances are in different units.
    if prediction_column(0) in shared:
        found["predictions"] = _compare_predictions(baseline, results)
    for column in ("confidence", "nearest_distance"):
        if column in shared and (difference := _compare_values(baseline, results, column)):
            found[column] = difference
    measures: dict[str, Shift] = {
        name: {
            "distance": distance,
            "p_value": p_value,
            "tripped": distance > limit and p_value < FALSE_ALARM_RATE / len(found),
            "change": change,
        }
        for name, (distance, p_value, change) in found.items()
    }
    return {"baseline": baseline.job.id, "limit": limit, "measures": measures}


def _compare_predictions(baseline: Results, results: Results) -> _Difference:
    """The total variation distance. Rejected rows count as one more class."""
    classes = baseline.job.model.classes.values
    places, others = match_classes(results.job.model.classes.values, classes)
    names = [*(f"class {printable(label)}" for label in classes + others), "rejected rows"]
    before = _prediction_counts(baseline, list(range(len(classes))), len(names))
    now = _prediction_counts(results, places, len(names))
    shares_before, shares_now = before / before.sum(), now / now.sum()
    moves = np.abs(shares_now - shares_before)
    most = int(moves.argmax())
    change = f"{names[most]} from {shares_before[most]:.1%} to {shares_now[most]:.1%}"
    return _Difference(float(moves.sum() / 2), mix_p_value(before, now), change)


def _prediction_counts(results: Results, places: list[int], size: int) -> Array:
    """`places` says where each of the model's classes is counted. Rejected rows come last."""
    counts = np.zeros(size, np.int64)
    for result in results:
        for key, rows in result.summary.counts.pairs.items():
            counts[places[key % len(places)]] += rows
        counts[-1] += sum(result.summary.counts.reasons.values())
    return counts


def mix_p_value(before: Array, now: Array) -> float:
    """How often dealing all the rows out at random makes two mixes differ as much as these.

    Unlike a chi-squared test, this holds for rare classes. To bound the time, very many classes
    are tested in groups, and very many rows as if they were fewer.
    """
    groups = np.arange(len(before)) % _MOST_TESTED_CLASSES
    shrink = int(before.sum() + now.sum()) // _MOST_SHUFFLED_ROWS + 1
    before, now = (np.bincount(groups, side).astype(np.int64) // shrink for side in (before, now))
    pooled, rows = before + now, int(now.sum())
    dealt = np.random.default_rng(0).multivariate_hypergeometric(pooled, rows, _SHUFFLES)
    gaps = np.abs(np.vstack([now, dealt]) * pooled.sum() - pooled * rows).sum(axis=1)
    return float(np.mean(gaps >= gaps[0]))


def _compare_values(baseline: Results, results: Results, column: str) -> _Difference | None:
    ranking = Ranking()
    for side, is_new in ((baseline, False), (results, True)):
        for result in side:
            values = to_numpy(split_rejected(result.table)[0][column])
            ranking.add(values, np.full(len(values), is_new))
    return kolmogorov_smirnov(ranking) if ranking.marked and ranking.unmarked else None


def kolmogorov_smirnov(ranking: Ranking) -> _Difference:
    """The widest gap between the two groups' distributions. The new job's rows are marked."""
    rows_before, rows_now = ranking.unmarked, ranking.marked
    distance, change = 0.0, "no change"
    for steps in ranking.steps():
        before, now = steps.unmarked / rows_before, steps.marked / rows_now
        gaps = np.abs(now - before)
        if gaps[at := gaps.argmax()] > distance:
            distance = float(gaps[at])
            change = (
                f"rows at {steps.values[at]:.4g} or more from {before[at]:.1%} to {now[at]:.1%}"
            )
    effective_rows = rows_before * rows_now / (rows_before + rows_now)
    return _Difference(distance, min(1.0, 2 * math.exp(-2 * effective_rows * distance**2)), change)
