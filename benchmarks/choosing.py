"""Folds and tuning against their peers, and the list of doubtful labels against cleanlab's.

python -m benchmarks.choosing [loo] [tune] [flips]
"""

import os
import sys
import tempfile

import numpy as np

import shardscore
from benchmarks import common
from benchmarks.common import print_row, timed


def ours(train, test=None, **options):
    """In a new store and cache, on rows that this process has not indexed."""
    os.environ["SHARDSCORE_CACHE"] = folder = tempfile.mkdtemp()
    return shardscore.run(train, test, store=f"{folder}/store", **options)


def row(work, peer, theirs, own):
    print_row(work, peer, f"{theirs:.1f}", f"{own:.2f}", f"{theirs / own:.0f}x")


def loo():
    import faiss

    features, labels, *_ = common.mnist()
    options = {"folds": "loo", "k": range(1, 26), "weights": "uniform,distance,temperature"}
    ours((features[1:], labels[1:]), **options)
    floats = features.astype(np.float32)

    def self_search():
        index = faiss.IndexFlatL2(floats.shape[1])
        index.add(floats)
        for start in range(0, len(floats), 1000):
            index.search(floats[start : start + 1000], 26)

    own, _ = timed(lambda: ours((features, labels), **options))
    row(
        "leave-one-out, 60,000 digits, 75 variants", "faiss, one search", timed(self_search)[0], own
    )


def tune():
    from sklearn.model_selection import GridSearchCV, PredefinedSplit
    from sklearn.neighbors import KNeighborsClassifier

    features, labels, queries, _ = common.mnist()
    train, ks, weights = (
        (features[:15_000], labels[:15_000]),
        range(1, 20, 2),
        ["uniform", "distance"],
    )
    folds = ours((train[0][::-1], train[1]), folds=5).predictions["fold"].to_numpy()
    search = GridSearchCV(
        KNeighborsClassifier(), {"n_neighbors": ks, "weights": weights}, cv=PredefinedSplit(folds)
    )
    own, _ = timed(lambda: ours(train, queries[:100], tune=True, k=ks, weights=weights))
    theirs, _ = timed(lambda: search.fit(train[0].astype(np.float32), train[1]))
    row("5-fold tuning of 20 settings, 15,000 digits", "GridSearchCV", theirs, own)


def flips():
    """Planted flips in the top hundred. Given features, cleanlab ranks by a 10-neighbour vote."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.neighbors import NearestNeighbors

    random = np.random.default_rng(0)
    for name, data, metric in (
        ("digits", common.mnist, "l2"),
        ("embeddings", common.embeddings, "cosine"),
    ):
        features, labels = (part[:10_000] for part in data()[:2])
        classes, labels = np.unique(labels, return_inverse=True)
        for share in (0.01, 0.05):
            flipped = random.random(len(labels)) < share
            noisy = (labels + flipped * random.integers(1, len(classes), len(labels))) % len(
                classes
            )
            nearest = NearestNeighbors(n_neighbors=10, metric=metric).fit(features).kneighbors()[1]
            votes = np.eye(len(classes))[noisy[nearest]].mean(axis=1)
            theirs = np.argsort(get_label_quality_scores(noisy, votes), kind="stable")[:100]
            found = [
                flipped[[one["row"] for one in report["suspects"]]].sum()
                for k in (5, 10)
                for report in [ours((features, noisy), folds=5, k=k, metric=metric).report]
            ]
            print_row(f"{name}, {share:.0%} flipped", *map(str, (flipped[theirs].sum(), *found)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for name in sys.argv[1:] or ("loo", "tune", "flips"):
            {"loo": loo, "tune": tune, "flips": flips}[name]()
