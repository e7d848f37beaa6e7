"""Time `shardscore.run` on arrays beside its peers' fit plus predict, and check the answers.

    python -m benchmarks.peers [--avx2 | --portable] [PATTERN ...]

Every KNN peer is tried on a share of the test rows; the fastest is then timed on all of them,
unless that would take over a minute, in which case its time is extrapolated and marked "~".
"""

import os
import sys
from pathlib import Path

from benchmarks.kernel_forms import KERNEL_FORMS

os.environ.pop("OPENBLAS_L2_SIZE", None)
if forms := [form for form in KERNEL_FORMS if f"--{form}" in sys.argv]:
    os.environ |= KERNEL_FORMS[forms[0]]
    os.environ |= {"OPENBLAS_CORETYPE": "Haswell", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    os.environ |= {"FAISS_OPT_LEVEL": "avx2", "FAISS_SIMD_LEVEL": "AVX2"}
elif sys.platform == "linux" and "avx512f" in Path("/proc/cpuinfo").read_text():
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"  # faiss's own OpenBLAS can miss the processor.

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
import sklearn.linear_model
import sklearn.neighbors
import sklearnex.linear_model
import sklearnex.neighbors

import shardscore
from benchmarks.common import Data, embeddings, labelled, mnist, normal, print_row, table, timed

ROUNDS = 3
Predict = Callable[[Any], Any]


def unit(rows: Any, metric: str) -> Any:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if metric == "cosine" else rows


def fit_scikit(module: Any, algorithm: str, rows: Any, labels: Any, k: int, metric: str) -> Predict:
    model = module.KNeighborsClassifier(k, algorithm=algorithm, p=1 + (metric != "l1"), n_jobs=-1)
    model.fit(unit(rows, metric), labels)
    return lambda test: model.predict(unit(test, metric))


def fit_faiss(rows: Any, labels: Any, k: int, metric: str) -> Predict:
    kinds = {"l2": faiss.METRIC_L2, "l1": faiss.METRIC_L1, "cosine": faiss.METRIC_INNER_PRODUCT}
    rows, classes = unit(rows, metric), labels.max() + np.int64(1)

    def predict(test: Any) -> Any:
        votes = labels[faiss.knn(test, rows, k, kinds[metric])[1]]
        cells = (np.arange(len(test))[:, None] * classes + votes).ravel()
        return np.bincount(cells, minlength=len(test) * classes).reshape(-1, classes).argmax(1)

    return predict


def fastest_knn_peer(data: Data, k: int, metric: str) -> tuple[str, float, Any]:
    rows, test = data.train.astype(np.float32), data.test.astype(np.float32)
    peers: dict[str, Callable[..., Predict]] = {"faiss": fit_faiss}
    for name, module in (("intelex", sklearnex.neighbors), ("scikit-learn", sklearn.neighbors)):
        for algorithm in ("brute", "kd_tree")[: 1 + (rows.shape[1] <= 32)]:
            peers[f"{name} {algorithm}"] = partial(fit_scikit, module, algorithm)
    estimates, answers = {}, {}
    for name, fit in peers.items():
        fitting, predict = timed(partial(fit, rows, data.train_labels, k, metric))
        count, seconds = 64, 0.0
        while seconds < 0.3 and count < len(test):
            count = min(count * 4, len(test))
            seconds, answers[name] = timed(partial(predict, test[:count]))
        estimates[name] = fitting + seconds * len(test) / count
    least, times = min(estimates.values()), {}
    if least > 60:
        name = min(estimates, key=estimates.__getitem__)
        return f"~{name}", least, answers[name]
    for name in (name for name in peers if estimates[name] < 1.5 * least):
        for _ in range(ROUNDS if least < 3 else 1):
            seconds, answers[name] = timed(
                lambda fit=peers[name]: fit(rows, data.train_labels, k, metric)(test)
            )
            times[name] = min(times.get(name, seconds), seconds)
    name = min(times, key=times.__getitem__)
    return name, times[name], answers[name]


def ours(data: Data, **options: Any) -> tuple[float, float, shardscore.Result, Any]:
    """The best first and repeat times. A repeat has the same training set and other test shards."""
    training, firsts, repeats = (data.train, data.train_labels), [], []
    other = data.test[::-1].copy(), data.test_labels[::-1].copy()
    for _ in range(ROUNDS + 1):  # The first round loads the kernels.
        with tempfile.TemporaryDirectory(dir=".") as store:
            run = partial(shardscore.run, training, store=store, **options)
            seconds, result = timed(partial(run, (data.test, data.test_labels)))
            firsts.append(seconds)
            repeats.append(timed(partial(run, other))[0])
            predictions = result.predictions["prediction"].to_numpy()
            if options.get("neighbours") is None and options.get("model") != "softmax":
                check_exact(data, predictions, **options)
    return min(firsts), min(repeats), result, predictions


def check_exact(data: Data, predictions: Any, k: Any, metric: str, **_: Any) -> None:
    """Hold a few rows to a float64 brute-force search."""
    for row in np.random.default_rng().integers(len(data.test), size=2):
        query, distances = unit(data.test[row : row + 1].astype(np.float64), metric), []
        for part in np.array_split(data.train, 200):
            gaps = unit(part.astype(np.float64), metric) - query
            distances.append((np.abs(gaps) if metric == "l1" else np.square(gaps)).sum(axis=1))
        nearest = np.argsort(np.concatenate(distances), kind="stable")[: np.ravel(k)[0]]
        assert predictions[row] == np.bincount(data.train_labels[nearest]).argmax(), row


def knn(name: str, make: Callable[[], Data], k: int = 5, metric: str = "l2") -> None:
    data = make()
    first, repeat, _, predictions = ours(data, k=k, metric=metric)
    peer, seconds, theirs = fastest_knn_peer(data, k, metric)
    agreed = f"{np.mean(theirs == predictions[: len(theirs)]):.2%}"
    print_row(name, peer, seconds, first, seconds / first, repeat, seconds / repeat, agreed)


def softmax(name: str, make: Callable[[], Data], optimum: float, least: tuple[int, int]) -> None:
    """Each peer gets the fewest iterations, from `least` up, that come within 0.1% of optimum."""
    data = make()
    first, repeat, result, predictions = ours(data, model="softmax")
    low, span = data.train.min(axis=0), np.ptp(data.train, axis=0)
    rows, test = ((x - low) / np.where(span, span, 1).astype("f4") for x in (data.train, data.test))

    def fit(module: Any, **settings: Any) -> Any:
        return module.LogisticRegression(tol=1e-10, **settings).fit(rows, data.train_labels)

    def objective(model: Any) -> float:
        right = model.predict_log_proba(rows)[np.arange(len(rows)), data.train_labels]
        return float(-right.mean(dtype=float) + np.square(model.coef_).sum() / (2 * len(rows)))

    assert result.report["training"]["objective"] < optimum * 1.001
    best: tuple[float, str, Any] = (np.inf, "", None)
    for peer, module, solver, iterations in (
        ("scikit-learn", sklearn.linear_model, "newton-cg", float(least[0])),
        ("intelex", sklearnex.linear_model, "lbfgs", float(least[1])),
        ("scikit-learn", sklearn.linear_model, "lbfgs", float(least[1])),
    ):
        seconds = 0.0
        while seconds < min(best[0], 120) and iterations < 5000:
            seconds, model = timed(partial(fit, module, solver=solver, max_iter=round(iterations)))
            if objective(model) < optimum * 1.001:
                predicting, theirs = timed(partial(model.predict, test))
                best = min(best, (seconds + predicting, f"{peer} {solver}", theirs))
                break
            iterations *= 1.1
    seconds, peer, theirs = best
    agreed = f"{np.mean(theirs == predictions):.2%}"
    print_row(name, peer, seconds, first, seconds / first, repeat, seconds / repeat, agreed)


def sweep(name: str, make: Callable[[], Data], ks: list[int], metric: str) -> None:
    data, weights = make(), ["uniform", "distance", "temperature"]
    alone = ours(data, k=max(ks), metric=metric)
    swept = ours(data, k=ks, metric=metric, weights=weights)
    costs = (
        f"{ours / base:.2f} of the cost" for ours, base in zip(swept[:2], alone[:2], strict=True)
    )
    print_row(
        name, "the largest k alone", alone[0], swept[0], next(costs), swept[1], next(costs), ""
    )


def hostile(kind: str) -> Data:
    train, _, test, _ = normal(50_000, 128)
    random = np.random.default_rng(2)
    if kind == "outliers":
        train[random.integers(len(train), size=500)] *= 1e4
    elif kind == "one huge feature":
        train[:, 5] *= 1e4
        test[:, 5] *= 1e4
    elif kind == "duplicates":
        train = train[random.integers(20, size=len(train))]
    elif kind == "far test rows":
        test = test + 300
    elif kind == "sorted rows":
        train = train[np.argsort(-np.linalg.norm(train, axis=1))]
    elif kind == "tight clusters":
        centres = random.standard_normal((10, 128), np.float32) * 30
        train, test = (x + centres[random.integers(10, size=len(x))] for x in (train, test))
    return labelled(train, test)


HOSTILE = (
    "outliers",
    "one huge feature",
    "duplicates",
    "far test rows",
    "sorted rows",
    "tight clusters",
)
TABLES = [(rows, features) for features in (2, 4, 8, 16, 32) for rows in (40_000, 1_000_000)]
CASES: dict[str, Callable[[str], None]] = {
    "MNIST L2, k=5": partial(knn, make=mnist),
    "MNIST L1, k=5": partial(knn, make=mnist, metric="l1"),
    "embeddings, cosine, k=20": partial(knn, make=embeddings, k=20, metric="cosine"),
    "embeddings, cosine, k=200": partial(knn, make=embeddings, k=200, metric="cosine"),
    **{f"normal 50,000 x {d}": partial(knn, make=partial(normal, 50_000, d)) for d in (128, 1024)},
    **{f"table {n:,} x {d}": partial(knn, make=partial(table, n, d)) for n, d in TABLES},
    **{f"hostile: {kind}": partial(knn, make=partial(hostile, kind)) for kind in HOSTILE},
    "sweep: MNIST, 15 variants": partial(sweep, make=mnist, ks=[1, 3, 5, 7, 9], metric="l2"),
    "sweep: embeddings, 12 variants": partial(
        sweep, make=embeddings, ks=[10, 20, 100, 200], metric="cosine"
    ),
    "softmax: MNIST": partial(softmax, make=mnist, optimum=0.23203, least=(9, 175)),
    "softmax: embeddings": partial(softmax, make=embeddings, optimum=1.08031, least=(15, 370)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    patterns = [word for word in sys.argv[1:] if not word.startswith("--")] or [""]
    print_row("work", "fastest peer", "peer s", "first s", "ratio", "repeat s", "ratio", "agree")
    for title, case in CASES.items():
        if any(title.startswith(pattern) for pattern in patterns):
            case(title)
