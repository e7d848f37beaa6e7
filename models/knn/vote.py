"""From neighbours to classes. One pass over a row's neighbours serves every k of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.decision import leader
from shardscore.models.prediction import Votes

_UNIFORM, _DISTANCE, _TEMPERATURE = range(3)
_WEIGHT_NAMES = ("uniform", "distance", "temperature")


@dataclass(frozen=True)
class VotingRules:
    variants: Sequence[tuple[int, str]]
    """Each k with its weighting. The first is the main one."""
    temperature: float = 0.07
    ties: str = "smallest"


class _Ballot(NamedTuple):
    """The variants in the order of counting: by weighting, then by k."""

    variant: Array
    k: Array
    weighting: Array
    temperature: float
    class_weights: Array


class _Count(NamedTuple):
    """One row's votes while they are counted."""

    slot_of_class: Array
    """-1 for a class that has no vote yet."""
    classes: Array
    weights: Array


def vote(
    labels: Array,
    class_weights: Array,
    neighbours: Array,
    distances: Array,
    rules: VotingRules,
    resources: Resources,
) -> tuple[Votes, Array]:
    """The main variant's votes, and each variant's winners as int32 (variants, rows)."""
    rows, classes, variants = len(neighbours), len(class_weights), rules.variants
    order = sorted((_WEIGHT_NAMES.index(name), k, at) for at, (k, name) in enumerate(variants))
    weighting, ks, variant = np.array(order).T.copy()
    ballot = _Ballot(variant, ks, weighting, float(rules.temperature), class_weights)
    slots = min(variants[0][0], classes)
    main = Votes(
        classes=np.empty((rows, slots), np.int32),
        weights=np.empty((rows, slots)),
        counts=np.empty(rows, np.int32),
        totals=np.empty(rows),
        first_listed_wins=rules.ties == "nearest",
    )
    winners = np.empty((len(variants), rows), np.int32)

    def count_batch(part: slice) -> None:
        count = _Count(
            np.full(classes, -1, np.int32), np.empty(classes, np.int32), np.empty(classes)
        )
        _count(labels, neighbours, distances, ballot, part.start, part.stop, count, main, winners)

    resources.map(count_batch, resources.batches(rows, 2**16, least=1024))
    return main, winners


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
    ballot: _Ballot,
    start: int,
    stop: int,
    count: _Count,
    main: Votes,
    winners: Array,
) -> None:
    """Classes take slots as they are met, so the slots are in the order of nearness."""
    for row in range(start, stop):
        counted, used, total = 0, 0, 0.0
        for turn in range(len(ballot.k)):
            weighting = ballot.weighting[turn]
            for place in range(counted, ballot.k[turn]):
                label = np.uint32(labels[np.uint32(neighbours[row, place])])
                weight = ballot.class_weights[label] * _weight(
                    weighting, distances[row, place], distances[row, 0], ballot.temperature
                )
                if count.slot_of_class[label] < 0:
                    count.slot_of_class[label] = used
                    count.classes[used], count.weights[used] = label, 0.0
                    used += 1
                count.weights[np.uint32(count.slot_of_class[label])] += weight
                total += weight
            counted = ballot.k[turn]
            best, _ = leader(count.classes, count.weights, used, main.first_listed_wins)
            winners[ballot.variant[turn], row] = count.classes[best]
            if ballot.variant[turn] == 0:
                main.counts[row], main.totals[row] = used, total
                for slot in range(used):
                    main.classes[row, slot] = count.classes[slot]
                    main.weights[row, slot] = count.weights[slot]
            if turn + 1 == len(ballot.k) or ballot.weighting[turn + 1] != weighting:
                for slot in range(used):
                    count.slot_of_class[np.uint32(count.classes[slot])] = -1
                counted, used, total = 0, 0, 0.0
