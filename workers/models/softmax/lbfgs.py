"""The default solver: L-BFGS on mean cross-entropy + |W|² / (2 C n), with the bias unpenalised.

It is preconditioned by the Hessian's diagonal in the basis of the features' principal axes, which
it estimates on a sample and refreshes as the fit sharpens. Parameters are one matrix: a row for
each feature, then the bias.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.models.softmax.objective import Examples

MOST_ITERATIONS = 3000
_MEMORY = 20
_WINDOW, _TOLERANCE = 8, 1.5e-4  # Stop when so many iterations gain under this share of the loss.
_MOST_ROTATED_FEATURES = 2048  # Past this the eigenvectors cost more than they save.


class Solver:
    def __init__(self, examples: Examples, sample: Array, penalty_weights: Array) -> None:
        """`sample` holds some rescaled rows; `penalty_weights` undo the rescaling in |W|²."""
        self._examples, self._penalty_weights = examples, penalty_weights
        self._sample = np.pad(sample, ((0, 0), (0, 1)), constant_values=1)
        self._basis: Array | None = None
        rotated = self._sample
        if sample.shape[1] <= _MOST_ROTATED_FEATURES:
            moments = (self._sample.T @ self._sample) / (10 * len(sample))
            moments += np.diag(np.append(penalty_weights / examples.count, 0))
            self._basis = np.linalg.eigh(moments)[1]
            rotated = self._sample @ self._basis
        self._squares = np.square(rotated)

    def solve(self, c: float, start: Array) -> tuple[Array, list[float], bool]:
        """The parameters, the objective at each iteration, and whether it has converged."""
        penalty = np.append(self._penalty_weights / (c * self._examples.count), 0)[:, None]

        def evaluate(point: Array) -> tuple[float, Array]:
            loss, by_weights, by_bias = self._examples.gradient(point[:-1], point[-1])
            pull = penalty * point
            return loss + float(np.vdot(pull, point)) / 2, np.vstack([by_weights, by_bias]) + pull

        point = start
        value, gradient = evaluate(point)
        history, pairs = [value], deque[tuple[Array, Array, float]](maxlen=_MEMORY)
        precondition = self._preconditioner(point, penalty)
        for iteration in range(1, MOST_ITERATIONS):
            direction = _direction(gradient, pairs, precondition)
            slope, step = float(np.vdot(gradient, direction)), 1.0
            while -slope * step > 1e-9 * value + 1e-12:
                reached, next_gradient = evaluate(point + step * direction)
                if reached <= value + 1e-4 * step * slope:
                    break
                step *= max(0.1, -slope * step / (2 * (reached - value - slope * step)))
            else:  # No gain is left that float32 can see, unless the stored pairs misled.
                if not pairs:
                    return point, history, True
                pairs.clear()
                continue
            move, turn = step * direction, next_gradient - gradient
            if (curvature := float(np.vdot(move, turn))) > 0:
                pairs.append((move, turn, curvature))
            point, value, gradient = point + move, reached, next_gradient
            history.append(value)
            window = max(_WINDOW, len(history) // 8)
            if len(history) > window and history[-1 - window] - value < _TOLERANCE * value:
                return point, history, True
            if iteration < 4 or iteration % 4 == 0:
                precondition = self._preconditioner(point, penalty)
        return point, history, False

    def _preconditioner(self, point: Array, penalty: Array) -> Callable[[Array], Array]:
        logits = self._sample @ point.astype(np.float32)
        odds = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30))
        shares = odds / odds.sum(axis=1, keepdims=True)
        doubt = shares * (1 - shares)
        doubt += doubt.mean() / 10 + 1e-9  # The sample misses most of a rare class's hard rows.
        curvature = (self._squares.T @ doubt) / len(doubt) + 1e-12
        if (basis := self._basis) is None:
            return lambda vector: vector / (curvature + penalty)
        diagonal = (curvature + np.square(basis.T) @ penalty).astype(np.float32)
        return lambda vector: basis @ ((basis.T @ vector.astype(np.float32)) / diagonal)


def _direction(
    gradient: Array,
    pairs: deque[tuple[Array, Array, float]],
    precondition: Callable[[Array], Array],
) -> Array:
    """The two-loop recursion."""
    direction, shares = -gradient, []
    for move, turn, curvature in reversed(pairs):
        shares.append(np.vdot(move, direction) / curvature)
        direction -= shares[-1] * turn
    direction = precondition(direction).astype(np.float64)
    if pairs:
        _, turn, curvature = pairs[-1]
        direction *= curvature / np.vdot(turn, precondition(turn))
    for (move, turn, curvature), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - np.vdot(turn, direction) / curvature) * move
    # Adding one vector to every class changes no probability, and can only add to the penalty.
    return np.asarray(direction - direction.mean(axis=1, keepdims=True))
