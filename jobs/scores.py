"""What a model says about a batch of rows. Classes are indexes into the training set's classes."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

NO_RANK = 2**31 - 1


@dataclass(frozen=True)
class Scores:
    predictions: Array
    """int32 (variants, rows). The first variant is the main one, which the rest describe."""
    confidence: Array
    """float64 (rows,): the probability of the predicted class."""
    tied: Array
    """bool (rows,): whether the tie rule chose the prediction."""
    truth_probability: Array
    """float64 (rows,): the probability of the true class; 0 if it is unseen or unknown."""
    truth_rank: Array
    """int32 (rows,): how many classes come before the true one; NO_RANK if it got no vote."""
    probabilities: Array | None = None
    """float64 (rows, classes), on request."""
    neighbours: Array | None = None
    """int32 (rows, k): positions in the training set, nearest first. KNN only."""
    distances: Array | None = None
    """float64 (rows, k). KNN only."""
    repeats: Array | None = None
    """bool (rows,): whether a training row equals this one. None without a training set."""
    directionless: Array | None = None
    """Positions of the rows that have no cosine distance, whose other entries mean nothing."""
