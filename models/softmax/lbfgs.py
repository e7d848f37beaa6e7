"""The default solver: L-BFGS on mean cross-entropy + |W|² / (2 C n), with the bias unpenalised.

It stops on a bound, and never because progress is slow. The penalty alone bends the objective, so
the optimum lies at most sum(gradient² / (2 penalty)) below the present value: the duality gap.

Large problems start in float32, and go on in float64 if that cannot close the gap.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.softmax.objective import Examples, Iterate
from shardscore.models.softmax.preconditioner import Preconditioner

_MOST_TRIALS = 50
_MEMORY = 20
_PATIENCE = 25  # Iterations that gain nothing, after which a precision is given up.
_POLISHING_STEPS = 4  # Newton's steps past convergence, which a small problem can well afford.
_NO_LOSS = 1e-18  # Only one class, or no penalty on classes that can be separated.


class _Probe(NamedTuple):
    step: float
    value: float
    slope: float


def search_line(
    evaluate: Callable[[Array], Iterate], start: Iterate, direction: Array
) -> Iterate | None:
    """The state after the step, or None if no step helps."""
    first = short = _Probe(0.0, start.value, float(np.vdot(start.gradient, direction)))
    if not -np.inf < first.slope < 0:
        return None
    step = 1.0
    long = None
    best = None
    for _ in range(_MOST_TRIALS):
        reached = evaluate(start.point + step * direction)
        trial = _Probe(step, reached.value, float(np.vdot(reached.gradient, direction)))
        if _helps(first, trial, start.noise):
            short = trial
            best = reached
            if trial.slope >= 0.9 * first.slope:
                break
        else:
            long = trial
        step = 4 * step if long is None else _between(short, long)
    return best


def _helps(first: _Probe, trial: _Probe, noise: float) -> bool:
    """Near the optimum, rounding hides a gain in the value long before it spoils the slope."""
    if trial.value < first.value + 1e-4 * trial.step * first.slope:
        return True
    if trial.slope <= 0:  # The objective is convex, so it fell all the way here.
        return trial.value <= first.value + 100 * noise
    return trial.value <= first.value + noise and trial.slope < -0.8 * first.slope


def _between(short: _Probe, long: _Probe) -> float:
    """Where the two tangents cross, which finds the kink that an outlier makes."""
    span = long.step - short.step
    share = np.divide(
        short.value - long.value + long.slope * span, (long.slope - short.slope) * span
    )
    return short.step + span * float(np.fmin(np.fmax(share, 0.01), 0.99))


class Stopping(NamedTuple):
    tolerance: float = 1e-3
    """A fit has converged when its objective is within this share of the optimum."""
    most_iterations: int = 3000


class Solution(NamedTuple):
    state: Iterate
    history: list[float]
    """The objective at each iteration."""
    converged: bool


def solve(examples: Examples, penalty: Array, start: Array, stopping: Stopping) -> Solution:
    """Minimise the examples' loss + sum(penalty * weights²) / 2, with each feature's penalty."""
    solver = _Solver(examples, penalty, start)
    state = solver.evaluate(start)
    solver.history.append(state.value)
    state = solver.descend(state, stopping)
    if (
        solver.dtype == np.float32
        and not solver.converged
        and len(solver.history) <= stopping.most_iterations
    ):
        solver.dtype = np.float64
        state = solver.descend(solver.evaluate(state.point), stopping)
    return Solution(state, [*solver.history[:-1], state.value], solver.converged)


class _Solver:
    def __init__(self, examples: Examples, penalty: Array, start: Array) -> None:
        self._examples = examples
        self._penalty = np.append(penalty, 0)[:, None]
        self._preconditioner = Preconditioner(examples, classes=start.shape[1])
        self.dtype: Any = np.float64 if self._preconditioner.is_small else np.float32
        self.history: list[float] = []
        self.converged = False

    def evaluate(self, point: Array) -> Iterate:
        self._preconditioner.passes += 1
        evaluation = self._examples.evaluate(point, self.dtype)
        pull = self._penalty * point
        value = evaluation.loss + float(np.vdot(pull, point)) / 2
        noise = 10 * float(np.finfo(self.dtype).eps) * value
        return Iterate(point, value, evaluation.gradient + pull, evaluation, noise)

    def descend(self, state: Iterate, stopping: Stopping) -> Iterate:
        """Iterate until the gap is closed, or until this precision can gain no more."""
        pairs = deque[tuple[Array, Array, float]](maxlen=_MEMORY)
        polishing = _POLISHING_STEPS if self._preconditioner.is_small else 0
        last_gain = state.value
        least_gap = np.inf
        idle = 0
        while idle < _PATIENCE and np.isfinite(state.value):
            ridge = self._ridge(state)
            gap = float((np.square(state.gradient) / ridge[:, None]).sum() / 2)
            self.converged |= (
                gap <= stopping.tolerance * (state.value - gap) or state.value < _NO_LOSS
            )
            polishing -= self.converged
            finished = polishing < 0 or gap <= 1e-16 * state.value or state.value < _NO_LOSS
            if finished or len(self.history) > stopping.most_iterations:
                break
            idle += 1
            if gap < 0.9 * least_gap or state.value < last_gain - state.noise:
                last_gain = state.value
                least_gap = min(gap, least_gap)
                idle = 0
            try:
                if self._preconditioner.refresh(state, ridge, self.dtype):
                    pairs.clear()
            except np.linalg.LinAlgError:  # The values are beyond this precision's range.
                break
            reached = search_line(self.evaluate, state, self._direction(state.gradient, pairs))
            if reached is None:
                if not pairs or self.converged:
                    break
                pairs.clear()  # They may have misled it.
                continue
            s, y = reached.point - state.point, reached.gradient - state.gradient
            if (sy := float(np.vdot(s, y))) > 0:
                pairs.append((s, y, sy))
            state = reached
            self.history.append(state.value)
        return state

    def _ridge(self, state: Iterate) -> Array:
        """The curvature that each feature, and then the bias, can be relied on to have.

        Where the penalty is next to nothing, a trace of one row's loss stands in for it. The bias
        has none, so it is bounded as a typical feature is, and its slope must be under 0.1% too.
        """
        value = max(state.value, _NO_LOSS)
        features = np.maximum(self._penalty[:-1, 0], 1e-13 * value / len(self._examples.rows))
        return np.append(features, min(np.median(features), value / 2000))

    def _direction(self, gradient: Array, pairs: deque[tuple[Array, Array, float]]) -> Array:
        """The two-loop recursion."""
        direction = -gradient
        shares = []
        for s, y, sy in reversed(pairs):
            shares.append(np.vdot(s, direction) / sy)
            direction -= shares[-1] * y
        direction = np.ascontiguousarray(self._preconditioner.divide(direction))
        if pairs and not self._preconditioner.is_whole:
            _, y, sy = pairs[-1]
            direction *= sy / np.vdot(y, self._preconditioner.divide(y))
        for (s, y, sy), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - np.vdot(y, direction) / sy) * s
        # Adding one vector to every class changes no probability, and can only add to the penalty.
        return np.asarray(direction - direction.mean(axis=1, keepdims=True))
