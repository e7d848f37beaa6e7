"""Time the estimators beside the faster of scikit-learn and scikit-learn-intelex.

    python -m benchmarks.estimators [PATTERN ...]

Each cell is the peer's time over ours. All have default parameters, but may use every core.
"""

import os

os.environ.pop("OPENBLAS_CORETYPE", None)  # Let BLAS choose its best kernels.
os.environ.pop("OPENBLAS_L2_SIZE", None)

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import sklearn.linear_model
import sklearn.neighbors
import sklearnex.linear_model
import sklearnex.neighbors

from benchmarks import common
from benchmarks.common import Data, print_row
from shardscore import estimators

QUERIES = (1, 10, 100, 1000, 10_000)
PEERS = {
    "KNeighborsClassifier": (sklearn.neighbors, sklearnex.neighbors),
    "LogisticRegression": (sklearn.linear_model, sklearnex.linear_model),
}


def seconds(function: Callable[[], Any], within: float = 0.2) -> float:
    """The median of as many calls as fit in the time, after the last contestant's threads rest."""
    time.sleep(0.1)
    times: list[float] = []
    while sum(times) < within:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def times_of(estimator: Callable[[], Any], data: Data, counts: tuple[int, ...]) -> list[float]:
    """Fit plus predict for each number of queries, and then one query on a fitted model."""

    def fit_and_predict(count: int) -> Any:
        return estimator().fit(data.train, data.train_labels).predict(data.test[:count])

    fitted = estimator().fit(data.train, data.train_labels)
    fitted.predict(data.test[:1])
    whole = [seconds(partial(fit_and_predict, count)) for count in counts]
    return [*whole, seconds(partial(fitted.predict, data.test[:1]))]


def compare(name: str, make: Callable[[], Data], estimator: str, counts: tuple[int, ...]) -> None:
    data, ours = make(), getattr(estimators, estimator)
    warmed = ours().fit(data.train, data.train_labels)
    for count in counts:  # Loads the kernels.
        warmed.predict(data.test[:count])
    peers = [times_of(getattr(module, estimator), data, counts) for module in PEERS[estimator]]
    pairs = zip(np.min(peers, axis=0), times_of(ours, data, counts), strict=True)
    *cells, fitted = (f"{peer / own:.1f}x ({own * 1e3:.3g} ms)" for peer, own in pairs)
    by_count = dict(zip(counts, cells, strict=True))
    print_row(name, *(by_count.get(count, "") for count in QUERIES), fitted)


def pixels() -> Data:
    data = common.mnist()
    return data._replace(train=data.train / np.float32(255), test=data.test / np.float32(255))


def table(rows: int, features: int) -> Callable[[], Data]:
    return partial(common.table, rows, features, 10_000)


WORK = {
    "KNN, MNIST as float32": (pixels, "KNeighborsClassifier", QUERIES),
    "KNN, 40,000 x 384 embeddings": (common.embeddings, "KNeighborsClassifier", QUERIES[:4]),
    "KNN, table of 100,000 x 8": (table(100_000, 8), "KNeighborsClassifier", QUERIES),
    "KNN, table of 1,000 x 20": (table(1000, 20), "KNeighborsClassifier", QUERIES),
    "logistic, MNIST as float32": (pixels, "LogisticRegression", (1000,)),
    "logistic, table of 100,000 x 8": (table(100_000, 8), "LogisticRegression", (1, 1000)),
    "logistic, table of 1,000 x 20": (table(1000, 20), "LogisticRegression", (1, 1000)),
}


def main() -> None:
    warnings.simplefilter("ignore")  # The peers do not always converge in 100 iterations.
    print_row("work", *(f"fit + {count:,}" for count in QUERIES), "1 query, fitted")
    print_row(*["---"] * (len(QUERIES) + 2))
    for name, arguments in WORK.items():
        if not sys.argv[1:] or any(pattern in name for pattern in sys.argv[1:]):
            compare(name, *arguments)


if __name__ == "__main__":
    main()
