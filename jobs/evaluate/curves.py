"""ROC-AUC, average precision and their curves, for two classes of which the second is positive."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.evaluate.ranking import Ranking, Steps
from shardscore.jobs.reports.schema import Curves
from shardscore.jobs.results.shard_result import ShardResult, split_rejected
from shardscore.storage.columns import to_numpy
from shardscore.storage.schema import Label

POSITIVE_PROBABILITY = "positive_probability"
_CURVE_STEPS = 50


class Areas(NamedTuple):
    roc_auc: float
    average_precision: float
    points: Steps
    """Where the curves bend, to within 2% of either class."""


def add_scores(ranking: Ranking, result: ShardResult) -> None:
    """Rank a result's scored rows that have a label, with the positive ones marked."""
    if POSITIVE_PROBABILITY not in result.table.column_names:
        return
    if not result.summary.counts.totals.get("labelled"):
        return
    scored = result._replace(table=split_rejected(result.table)[0])
    scores, truth = to_numpy(scored.table[POSITIVE_PROBABILITY]), scored.true_classes()
    if truth.min() < 0:
        scores, truth = scores[truth >= 0], truth[truth >= 0]
    ranking.add(scores, truth == 1)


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


def curves(points: Steps, positive: Label) -> Curves:
    false, true = points.unmarked, points.marked
    return {
        "positive": positive,
        "threshold": points.values.tolist(),
        "false_positive_rate": (false / false[-1]).tolist(),
        "recall": (true / true[-1]).tolist(),
        "precision": (true / (true + false)).tolist(),
    }
