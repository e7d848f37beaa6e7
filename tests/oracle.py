"""KNN by the book, in float64, sharing no code with the product."""

import numpy as np


def points(train, test, metric, scale):
    train, test = (np.array(rows, np.float64) for rows in (train, test))
    if scale != "none":
        shift, spread = train.min(axis=0), np.ptp(train, axis=0)
        if scale == "standard":
            shift = np.where(spread == 0, shift, train.cumsum(axis=0)[-1] / len(train))
            spread = np.sqrt(np.square(train - shift).cumsum(axis=0)[-1] / len(train))
        train, test = ((rows - shift) / np.where(spread > 0, spread, 1) for rows in (train, test))
    if metric == "cosine":
        with np.errstate(all="ignore"):
            train, test = (x / np.sqrt(np.square(x).sum(axis=1))[:, None] for x in (train, test))
    return train, test


def neighbours(train, test, k, metric="l2", scale="none"):
    """The rows and distances of each test row's k nearest."""
    train, test = points(train, test, metric, scale)
    size = np.abs if metric == "l1" else np.square
    sums = np.array([size(train - query).sum(axis=1) for query in test])
    rows = np.argsort(sums, axis=1, kind="stable")[:, :k]
    sums = np.take_along_axis(sums, rows, axis=1)
    return rows, {"l1": sums, "l2": np.sqrt(sums), "cosine": sums / 2}[metric]


def vote(labels, distances, weights, ties, temperature=0.07):
    """One row's winner, its share, and whether it was tied."""
    if weights == "temperature":
        amounts = np.exp((distances[0] - distances) / temperature)
    elif weights == "distance":
        amounts = 1 / distances if distances[0] else distances == 0
    else:
        amounts = np.ones(len(labels))
    votes = {}
    for label, amount in zip(labels, amounts, strict=True):
        votes[label] = votes.get(label, 0) + amount
    leaders = [label for label in votes if votes[label] == max(votes.values())]
    winner = min(leaders) if ties == "smallest" else leaders[0]
    return winner, votes[winner] / sum(votes.values()), len(leaders) > 1
