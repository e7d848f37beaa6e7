"""How far a job's outputs have moved from a baseline's. This needs no labels."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.job import Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.kinds.base import Units
from shardscore.jobs.labels import match_classes
from shardscore.jobs.measures.ranking import Ranking
from shardscore.jobs.reports.schema import Drift, Shift
from shardscore.jobs.results import Results, prediction_column, split_rejected
from shardscore.models.own.trial import outputs_agree
from shardscore.storage.columns import to_numpy
from shardscore.text import printable

FALSE_ALARM_RATE = 0.001
"""For all the measures together. It is low because one baseline serves many runs, so a baseline
that is a little unusual raises the rate for them all."""

_SHUFFLES = 9999
_MOST_SHUFFLED_CLASSES, _SHUFFLES_FOR_A_MEAN = 250, 50
_MOST_SHUFFLED_ROWS = 10**8
_RELATIVE_NOISE = 1e-5


class _Difference(NamedTuple):
    distance: float
    p_value: float
    change: str


def measure_drift(baseline: Results, results: Results, limit: float) -> Drift:
    """Each measure that both jobs have. One trips if it is significant and over the limit."""
    shared = set(baseline.facts.columns) & set(results.facts.columns)
    found = {}
    if "nearest_distance" in shared and not _measure_alike(baseline.job, results.job):
        shared.discard("nearest_distance")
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


def _units(job: Job) -> Units:
    return kind_of(job.spec).distance_units(job)


def _measure_alike(before: Job, now: Job) -> bool:
    """Whether two jobs' distances are in the same units."""
    if _units(before).name != _units(now).name:
        return False
    ours, theirs = before.model.own, now.model.own
    if not (ours and ours.trial and theirs and theirs.trial):
        return True
    if (ours.identity, ours.setup, ours.trial.version) != (
        theirs.identity,
        theirs.setup,
        theirs.trial.version,
    ):
        return False
    signatures = ours.trial.signature, theirs.trial.signature
    comparable = ours.sample == theirs.sample and all(signatures) and not ours.trial.is_random
    return not comparable or outputs_agree(*signatures)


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

    Unlike a chi-squared test, this holds for rare classes. To bound the time, very many rows are
    tested as if they were fewer, and very many classes by a bound: one row moves the distance so
    little that it stays near its mean (McDiarmid's inequality).
    """
    shrink = int(before.sum() + now.sum()) // _MOST_SHUFFLED_ROWS + 1
    before, now = (side[before + now > 0] // shrink for side in (before, now))
    pooled = before + now
    rows = int(now.sum())
    shuffles = _SHUFFLES if len(pooled) <= _MOST_SHUFFLED_CLASSES else _SHUFFLES_FOR_A_MEAN
    dealt = np.random.default_rng(0).multivariate_hypergeometric(pooled, rows, shuffles)
    gaps = np.abs(np.vstack([now, dealt]) * pooled.sum() - pooled * rows).sum(axis=1)
    if shuffles == _SHUFFLES:
        return float(np.mean(gaps >= gaps[0]))
    excess = max(0, gaps[0] - gaps[1:].mean()) / (2 * rows * int(before.sum()))
    return _tail(excess, int(before.sum()), rows)


def _tail(distance: float, rows: int, other_rows: int) -> float:
    return math.exp(-2 * distance**2 * rows * other_rows / (rows + other_rows))


def _compare_values(baseline: Results, results: Results, column: str) -> _Difference | None:
    def values(side: Results) -> Iterator[Array]:
        return (to_numpy(split_rejected(result.table)[0][column]) for result in side)

    noise = _units(results.job).rounding if column == "nearest_distance" else 0.0
    return kolmogorov_smirnov(values(baseline), values(results), noise)


def kolmogorov_smirnov(
    before: Iterable[Array], now: Iterable[Array], noise: float
) -> _Difference | None:
    """The widest gap between two distributions, once either may be raised by its rounding.

    Many rows often share a value, and the last digit of that would otherwise decide the gap.
    """
    risen, fallen = Ranking(), Ranking()  # The marked rows of each are those that may be higher.
    for parts, higher_in, lower_in in ((before, fallen, risen), (now, risen, fallen)):
        for values in parts:
            higher_in.add(values, np.ones(len(values), np.bool_))
            raised = values + (_RELATIVE_NOISE * np.abs(values) + noise)
            lower_in.add(raised, np.zeros(len(values), np.bool_))
    if not (risen.marked and fallen.marked):
        return None
    distance = 0.0
    change = "no change"
    for ranking in (risen, fallen):
        for steps in ranking.steps():
            lower, higher = steps.unmarked / ranking.unmarked, steps.marked / ranking.marked
            if (gap := higher[at := (higher - lower).argmax()] - lower[at]) > distance:
                shares = (lower[at], higher[at]) if ranking is risen else (higher[at], lower[at])
                change = "rows at {:.4g} or more from {:.1%} to {:.1%}".format(
                    steps.values[at], *shares
                )
                distance = float(gap)
    return _Difference(distance, min(1.0, 2 * _tail(distance, risen.marked, fallen.marked)), change)
