"""A job's measures as gates see them: a rejected row is wrong, so rejecting rows is no help.

A rejected row is a miss for its class. If even its label could not be read, it is a miss for the
class where that costs most.
"""

import math
from functools import cached_property

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.judging.metrics import class_counts
from shardscore.jobs.measures.counts import LEAST_PROBABILITY, Counts
from shardscore.jobs.measures.ranking import Ranking, areas
from shardscore.jobs.measures.table import RANKING_MEASURES, Requirement
from shardscore.jobs.reports.schema import Report
from shardscore.jobs.results import Results, split_rejected


class StrictMeasures:
    def __init__(self, report: Report, results: Results, counts: Counts, ranking: Ranking) -> None:
        self._report = report
        self._results = results
        self._counts = counts
        self._ranking = ranking
        self._labelled = report["labelled"]
        self._rejected = report["rows"]["rejected"]

    @property
    def accuracy(self) -> float | None:
        judged = self._labelled + self._rejected
        return self._report["correct"] / judged if self._labelled else None

    def value(self, requirement: Requirement) -> float | None:
        """None if the measure is undefined."""
        if not self._labelled:
            return None
        if requirement.measure == "accuracy":
            return self.accuracy
        if requirement.measure == "log_loss":
            return self._log_loss()
        if requirement.measure in RANKING_MEASURES:
            return self._area(requirement.measure)
        if requirement.label is None:
            return self._average("f1" if requirement.measure == "macro_f1" else "recall")
        if (index := requirement.class_index(self._results.classes)) is None:
            return None
        _, unknown = self._rejected_by_class
        value = float(self._per_class(requirement.measure, unknown)[index])
        return None if math.isnan(value) else value

    @cached_property
    def _rejected_by_class(self) -> tuple[Array, int]:
        """The rejected rows of each class, and those without a label."""
        rows = np.zeros(len(self._results.classes) + 1, np.int64)
        for result in self._results if self._rejected else ():
            rejected = result._replace(table=split_rejected(result.table)[1])
            np.add.at(rows, self._results.true_classes(rejected), 1)
        return rows[:-1], int(rows[-1])

    def _per_class(self, measure: str, further_misses: int) -> Array:
        """NaN where it is undefined."""
        support, _, claimed, correct = class_counts(self._results, self._counts)
        rejected, _ = self._rejected_by_class
        rows = support + rejected
        rows = rows + further_misses * (rows > 0)
        with np.errstate(invalid="ignore"):
            if measure == "precision":  # Any other class's row could have been taken for this one.
                return np.asarray(correct / (claimed + self._rejected - rejected))
            return np.asarray(
                correct / rows if measure == "recall" else 2 * correct / (rows + claimed)
            )

    def _average(self, measure: str) -> float:
        _, unknown = self._rejected_by_class
        values = self._per_class(measure, 0)
        worst_cost = np.nanmax(values - self._per_class(measure, unknown))
        return float((np.nansum(values) - worst_cost) / np.count_nonzero(~np.isnan(values)))

    def _log_loss(self) -> float | None:
        if (loss := self._report["log_loss"]) is None or not self._rejected:
            return loss
        total = loss * self._labelled - math.log(LEAST_PROBABILITY) * self._rejected
        return total / (self._labelled + self._rejected)

    def _area(self, measure: str) -> float | None:
        if self._report.get(measure) is None:
            return None
        rejected, unknown = self._rejected_by_class
        negatives, positives = rejected.tolist()[:: 1 if self._results.facts.positive else -1]
        either_way = {(negatives + unknown, positives), (negatives, positives + unknown)}
        found = (
            areas(self._ranking, negatives_first=first, positives_missed=missed)
            for first, missed in either_way
        )
        return min(float(getattr(one, measure)) for one in found)
