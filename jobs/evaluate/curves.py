"""ROC-AUC, average precision and their curves."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.evaluate.ranking import Ranking, Steps
from shardscore.jobs.manifest import TestFacts
from shardscore.jobs.reports.schema import Curves
from shardscore.jobs.results.shard_result import ShardResult, positive_scores, split_rejected
from shardscore.storage.schema import Label

_CURVE_STEPS = 50


class Areas(NamedTuple):
    roc_auc: float
    average_precision: float
    points: Steps
    """Where the curves bend, to within 2% of either class."""


def add_scores(ranking: Ranking, result: ShardResult, facts: TestFacts) -> None:
    """Rank a result's scored rows that have a label, with the positive ones marked."""
    if facts.positive is None or not result.summary.counts.totals.get("labelled"):
        return
    scored = result._replace(table=split_rejected(result.table)[0])
    if (scores := positive_scores(scored.table, facts)) is None:
        return
    if (truth := scored.true_classes()).min() < 0:
        scores, truth = scores[truth >= 0], truth[truth >= 0]
    ranking.add(scores, truth == facts.positive)


def areas(ranking: Ranking, *, negatives_first: int = 0, positives_missed: int = 0) -> Areas:
    """The ranking must hold both classes. Rejected rows can be added as wrong as they can be."""
    twice_area, precision_sum, points = 0, 0.0, []
    false_before = true_before = 0
    false_levels, true_levels = _levels(ranking.unmarked), _levels(ranking.marked)
    for steps in ranking.steps():
        false, true = steps.unmarked, steps.marked
        new_false = np.diff(false, prepend=false_before)
        new_true = np.diff(true, prepend=true_before)
        twice_area += 2 * int(new_false @ true) - int(new_false @ new_true)
        precision_sum += float((true / (true + false + negatives_first) * new_true).sum())
        bends = _crossings(false, false_before, false_levels)
        bends |= _crossings(true, true_before, true_levels)
        if bends:
            points.append([column[sorted(bends)] for column in steps])
        false_before, true_before = int(false[-1]), int(true[-1])
    negatives, positives = ranking.unmarked + negatives_first, ranking.marked + positives_missed
    return Areas(
        twice_area / (2 * negatives * positives),
        precision_sum / positives,
        Steps(*map(np.concatenate, zip(*points, strict=True))),
    )


def _levels(total: int) -> list[int]:
    return [1 + (total - 1) * step // _CURVE_STEPS for step in range(_CURVE_STEPS + 1)]


def _crossings(counts: Array, before: int, levels: list[int]) -> set[int]:
    """The places on either side of where rising counts pass each level."""
    last = int(counts[-1])
    places = [int(counts.searchsorted(level)) for level in levels if before < level <= last]
    return {*places, *(place - 1 for place in places if place)}


def curves(points: Steps, positive: Label, *, are_logits: bool) -> Curves:
    thresholds = points.values
    if are_logits:  # A hair low, so that a row's own probability is at or over its threshold.
        thresholds = np.exp(-np.logaddexp(0, -thresholds)) * (1 - 1e-13)
    false, true = points.unmarked, points.marked
    return {
        "positive": positive,
        "threshold": thresholds.tolist(),
        "false_positive_rate": (false / false[-1]).tolist(),
        "recall": (true / true[-1]).tolist(),
        "precision": (true / (true + false)).tolist(),
    }
