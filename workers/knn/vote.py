"""From neighbours to classes. One pass over a row's neighbours serves every k of a sweep."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscore.jobs.scores import NO_RANK, Array, Scores
from shardscore.workers.compute import Resources, inline, kernel

_UNIFORM, _DISTANCE, _TEMPERATURE = range(3)
_WEIGHT_NAMES = ("uniform", "distance", "temperature")


class _Ballot(NamedTuple):
    """The variants in the order of counting: by weighting, then by k."""

    variant: Array
    k: Array
    weighting: Array
    temperature: float
    nearest_wins: bool


class _Tally(NamedTuple):
    predictions: Array
    confidence: Array
    tied: Array
    truth_probability: Array
    truth_rank: Array
    probabilities: Array


def vote(
    labels: Array,
    neighbours: Array,
    distances: Array,
    truth: Array,
    *,
    classes: int,
    variants: Sequence[tuple[int, str]],
    temperature: float,
    ties: str,
    probabilities: bool,
    resources: Resources,
) -> Scores:
    """Count the votes of each variant, a (k, weights) pair. `truth` is -1 where it is unknown."""
    count, main_k = len(neighbours), variants[0][0]
    order = sorted((_WEIGHT_NAMES.index(name), k, at) for at, (k, name) in enumerate(variants))
    weighting, ks, variant = np.array(order).T.copy()
    ballot = _Ballot(variant, ks, weighting, float(temperature), ties == "nearest")
    tally = _Tally(
        np.empty((len(variants), count), np.int32),
        np.empty(count),
        np.empty(count, np.bool_),
        np.empty(count),
        np.empty(count, np.int32),
        np.zeros((count if probabilities else 0, classes)),
    )
    labels, truth = labels.astype(np.int32, copy=False), np.array(truth, np.int32)

    def count_batch(part: slice) -> None:
        votes, voted = np.full(classes, -1.0), np.empty(neighbours.shape[1], np.int32)
        _count(
            labels, neighbours, distances, truth, ballot, part.start, part.stop, tally, votes, voted
        )

    resources.map(count_batch, resources.batches(count, 2**16, least=1024))
    return Scores(
        *tally[:5],
        probabilities=tally.probabilities if probabilities else None,
        neighbours=neighbours[:, :main_k],
        distances=distances[:, :main_k],
        repeats=distances[:, 0] == 0,
    )


@inline
def _weight(weighting: int, distance: float, least: float, temperature: float) -> float:
    if weighting == _UNIFORM or least == np.inf:
        return 1.0
    if weighting == _TEMPERATURE:
        return float(np.exp((least - distance) / temperature))
    if least < 1e-300:  # Zero, or so near it that 1 / distance would overflow the sums.
        return 1.0 if distance == least else 0.0
    return 1 / distance


@kernel
def _count(
    labels: Array,
    neighbours: Array,
    distances: Array,
    truth: Array,
    ballot: _Ballot,
    start: int,
    stop: int,
    tally: _Tally,
    votes: Array,
    voted: Array,
) -> None:
    """`voted` lists the classes met so far, nearest first; `votes` is -1 for all others."""
    for row in range(start, stop):
        counted, met, total = 0, 0, 0.0
        for turn in range(len(ballot.k)):
            weighting = ballot.weighting[turn]
            for place in range(counted, ballot.k[turn]):
                label = np.uint32(labels[np.uint32(neighbours[row, place])])
                weight = _weight(
                    weighting, distances[row, place], distances[row, 0], ballot.temperature
                )
                voted[met] = label
                met += votes[label] < 0
                votes[label] = max(votes[label], 0.0) + weight
                total += weight
            counted = ballot.k[turn]
            most, winner, level = 0.0, 2**31 - 1, 0
            for index in range(met):
                most = max(most, votes[np.uint32(voted[index])])
            for index in range(met):
                leads = votes[np.uint32(voted[index])] == most
                level += leads
                key = index if ballot.nearest_wins else voted[index]
                winner = min(winner, key if leads else winner)
            tally.predictions[ballot.variant[turn], row] = (
                voted[winner] if ballot.nearest_wins else winner
            )
            if ballot.variant[turn] == 0:
                tally.confidence[row], tally.tied[row] = most / total, level > 1
                true = truth[row]
                share = max(votes[true], 0.0) if 0 <= true < len(votes) else 0.0
                ahead, passed = 0, False
                for index in range(met):
                    other = np.int64(voted[index])
                    passed |= other == true
                    first = (not passed) if ballot.nearest_wins else other < true
                    ahead += (votes[other] > share) | ((votes[other] == share) & first)
                    if len(tally.probabilities):
                        tally.probabilities[row, other] = votes[other] / total
                tally.truth_probability[row] = share / total
                tally.truth_rank[row] = ahead if share > 0 else NO_RANK
            if turn + 1 == len(ballot.k) or ballot.weighting[turn + 1] != weighting:
                for index in range(met):
                    votes[np.uint32(voted[index])] = -1.0
                counted, met, total = 0, 0, 0.0
