"""Intervals and exact tests for counts of correct rows. All intervals are at 95%."""

import math
from collections.abc import Callable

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
    change, changed, total = gained - lost, lost + gained + 1, rows + 2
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


def _lower_tail(
    log_mass: Callable[[int], float], seen: int, least: int, most: int, mean: float
) -> float:
    """P(X <= seen), summing away from the mean until the terms vanish."""
    total = 0.0
    for count in range(seen, least - 1, -1) if seen <= mean else range(seen + 1, most + 1):
        total += (term := math.exp(log_mass(count)))
        if term <= total * 1e-16:
            break
    return min(1.0, max(0.0, total if seen <= mean else 1 - total))


def mcnemar_drop(lost: int, gained: int) -> float:
    """The exact one-sided p-value for so few rows gained among those that changed."""
    changed = lost + gained
    return _lower_tail(
        lambda count: _log_choose(changed, count) - changed * math.log(2),
        *(gained, 0, changed, changed / 2),
    )


def fisher_drop(correct_a: int, rows_a: int, correct_b: int, rows_b: int) -> float:
    """The exact one-sided p-value for B having so few of the correct rows."""
    correct, rows = correct_a + correct_b, rows_a + rows_b
    ways = _log_choose(rows, correct)
    return _lower_tail(
        lambda count: _log_choose(rows_b, count) + _log_choose(rows_a, correct - count) - ways,
        *(correct_b, max(0, correct - rows_a), min(rows_b, correct), correct * rows_b / rows),
    )
