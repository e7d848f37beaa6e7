"""Intervals and exact tests for counts of correct rows. All intervals are at 95%."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

_Z = 1.959963984540054


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def wilson(correct: int, rows: int) -> list[float] | None:
    if rows == 0:
        return None
    middle = (correct + _Z**2 / 2) / (rows + _Z**2)
    half = _Z * math.sqrt(correct * (rows - correct) / rows + _Z**2 / 4) / (rows + _Z**2)
    return [middle - half if correct else 0.0, middle + half if correct < rows else 1.0]


def paired_interval(lost: int, gained: int, rows: int) -> list[float]:
    """For (gained - lost) / rows, by Agresti and Min's method: half a row added to each cell."""
    change = gained - lost
    changed = lost + gained + 1
    total = rows + 2
    half = _Z * math.sqrt(changed - change**2 / total) / total
    return [max(-1.0, change / total - half), min(1.0, change / total + half)]


def unpaired_interval(correct_a: int, rows_a: int, correct_b: int, rows_b: int) -> list[float]:
    """For B's accuracy less A's, by Newcombe's method from the two Wilson intervals."""
    a, b = correct_a / rows_a, correct_b / rows_b
    low_a, high_a = wilson(correct_a, rows_a) or (0, 1)
    low_b, high_b = wilson(correct_b, rows_b) or (0, 1)
    return [b - a - math.hypot(b - low_b, high_a - a), b - a + math.hypot(high_b - b, a - low_a)]


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


class _Distribution(NamedTuple):
    """Of a count, whose probability rises to one peak and then falls."""

    log_mass: Callable[[int], float]
    least: int
    peak: int
    most: int

    def mass(self, counts: range) -> float:
        """The probability of counts that run away from the peak, summed until the terms vanish."""
        total = 0.0
        for count in counts:
            total += (term := math.exp(self.log_mass(count)))
            if term <= total * 1e-16:
                break
        return total

    def at_most(self, seen: int) -> float:
        if seen < self.peak:
            return min(1.0, self.mass(range(seen, self.least - 1, -1)))
        return max(0.0, 1 - self.mass(range(seen + 1, self.most + 1)))

    def as_rare_as(self, seen: int) -> float:
        """The probability of all the counts that are no likelier than this one."""
        level = self.log_mass(seen) + 1e-7  # Equal probabilities may differ in their rounding.
        total = 0.0
        for side in (range(self.peak, self.least - 1, -1), range(self.peak + 1, self.most + 1)):
            first_rare = bisect_left(side, True, key=lambda count: self.log_mass(count) <= level)
            total += self.mass(side[first_rare:])
        return min(1.0, total)


def mcnemar_drop(lost: int, gained: int) -> float:
    """The exact one-sided p-value for so few rows gained among those that changed."""
    changed = lost + gained

    def log_mass(count: int) -> float:
        return _log_choose(changed, count) - changed * math.log(2)

    return _Distribution(log_mass, 0, changed // 2, changed).at_most(gained)


def _correct_rows_of_b(correct: int, rows_a: int, rows_b: int) -> _Distribution:
    """How many of the correct rows fall to B, if they fall at random."""
    ways = _log_choose(rows_a + rows_b, correct)

    def log_mass(count: int) -> float:
        return _log_choose(rows_b, count) + _log_choose(rows_a, correct - count) - ways

    peak = (correct + 1) * (rows_b + 1) // (rows_a + rows_b + 2)
    return _Distribution(log_mass, max(0, correct - rows_a), peak, min(rows_b, correct))


def fisher_drop(correct_a: int, rows_a: int, correct_b: int, rows_b: int) -> float:
    """The exact one-sided p-value for B having so few of the correct rows."""
    return _correct_rows_of_b(correct_a + correct_b, rows_a, rows_b).at_most(correct_b)


def fisher_two_sided(correct_a: int, rows_a: int, correct_b: int, rows_b: int) -> float:
    return _correct_rows_of_b(correct_a + correct_b, rows_a, rows_b).as_rare_as(correct_b)


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, corrected for having made this many tests."""
    corrected = list(p_values)
    highest = 0.0
    for done, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - done) * p_values[index])
        corrected[index] = min(1.0, highest)
    return corrected
