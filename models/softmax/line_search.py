"""How far to go along a direction: a step that meets Wolfe's conditions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.softmax.objective import Evaluation

_MOST_TRIALS = 50


class State(NamedTuple):
    """The objective at a point, penalty included."""

    point: Array
    value: float
    gradient: Array
    evaluation: Evaluation
    noise: float
    """A change in `value` that rounding can explain."""


class _Trial(NamedTuple):
    step: float
    value: float
    slope: float


def search_line(evaluate: Callable[[Array], State], start: State, direction: Array) -> State | None:
    """The state after the step, or None if no step helps."""
    first = short = _Trial(0.0, start.value, float(np.vdot(start.gradient, direction)))
    if not -np.inf < first.slope < 0:
        return None
    step, long, best = 1.0, None, None
    for _ in range(_MOST_TRIALS):
        reached = evaluate(start.point + step * direction)
        trial = _Trial(step, reached.value, float(np.vdot(reached.gradient, direction)))
        if _helps(first, trial, start.noise):
            short, best = trial, reached
            if trial.slope >= 0.9 * first.slope:
                break
        else:
            long = trial
        step = 4 * step if long is None else _between(short, long)
    return best


def _helps(first: _Trial, trial: _Trial, noise: float) -> bool:
    """Near the optimum, rounding hides a gain in the value long before it spoils the slope."""
    if trial.value < first.value + 1e-4 * trial.step * first.slope:
        return True
    if trial.slope <= 0:  # The objective is convex, so it fell all the way here.
        return trial.value <= first.value + 100 * noise
    return trial.value <= first.value + noise and trial.slope < -0.8 * first.slope


def _between(short: _Trial, long: _Trial) -> float:
    """Where the two tangents cross, which finds the kink that an outlier makes."""
    span = long.step - short.step
    share = np.divide(
        short.value - long.value + long.slope * span, (long.slope - short.slope) * span
    )
    return short.step + span * float(np.fmin(np.fmax(share, 0.01), 0.99))
