"""Seeded tables on which a softmax solver is tempted to stop early, and their optimum."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression

FAULTS = ("one sentinel", "sentinels", "outlier rows", "log-normal", "units", "twins", "rare class")


def hard_table(seed, rows=None, width=None, classes=None):
    """Features, labels and C."""
    random = np.random.default_rng(seed)
    rows = rows or random.choice([60, 300, 2000])
    width, classes = width or random.choice([2, 5, 12]), classes or random.choice([2, 2, 3, 5])
    fault = FAULTS[seed % len(FAULTS)]
    labels = random.integers(classes, size=rows)
    if fault == "rare class":
        labels[labels == 0] = 1
    labels[:classes] = range(classes)
    centres = random.normal(0, random.choice([1, 3, 6]) / np.sqrt(width), (classes, width))
    features = centres[labels] + random.standard_normal((rows, width))
    far = random.choice([-9999, 999_999, 99_999_999])
    if fault == "one sentinel":
        features[random.integers(rows), centres.std(axis=0).argmax()] = far
    elif fault == "sentinels":
        features[random.random(features.shape) < random.choice([2 / rows, 0.05])] = far
    elif fault == "outlier rows":
        features[random.integers(rows, size=3)] *= far / 100
    elif fault == "log-normal":
        features = np.exp(features * random.uniform(1, 3))
    elif fault == "units":
        features = (features + random.normal(0, 100, width)) * 10 ** random.uniform(-4, 6, width)
    elif fault == "twins":
        features[:, 0] = features[:, 1] + features[:, 0] / 1000
    return features, labels, float(random.choice([0.01, 1, 1, 1e4, 1e6]))


def unit_of(features, scaling):
    unit = {"none": 1.0, "range": np.ptp(features, axis=0), "standard": features.std(axis=0)}
    return np.where(unit[scaling] > 0, unit[scaling], np.ones(features.shape[1]))


def objective(features, labels, c, scaling, weights, bias, row_weights=None):
    logits = features @ weights + bias
    gaps = logits - logits[np.arange(len(labels)), labels][:, None]
    loss = np.average(np.logaddexp.reduce(gaps, axis=1), weights=row_weights)
    return loss + np.square(weights.T * unit_of(features, scaling)).sum() / (2 * c * len(labels))


def scikit_learns_fit(features, labels, c, scaling, **options):
    """Weights and bias for unscaled features, fitted as tightly as scikit-learn can."""
    shift, unit, binary = np.median(features, 0), unit_of(features, scaling), labels.max() == 1
    peer = LogisticRegression(
        C=2 * c if binary else c, solver="newton-cholesky", tol=1e-12, max_iter=200, **options
    )
    with warnings.catch_warnings(action="ignore"):  # It finds many of these tables hard too.
        peer.fit((features - shift) / unit, labels)
    weights, bias = peer.coef_.T / unit[:, None], peer.intercept_
    if binary:
        weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
    return weights, bias - shift @ weights
