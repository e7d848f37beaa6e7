"""From any model's scores to its answer, and to where the true class stands among those scores."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import lanes
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.simd import (
    at_most,
    count_bits,
    load1,
    loadable,
    lowest_bit,
    splat,
    total,
)
from shardscore.models.prediction import Logits, Votes

NO_RANK = 2**31 - 1


class Decision(NamedTuple):
    prediction: Array
    """int32: the index of the winning class."""
    confidence: Array
    """float64: its probability."""
    tied: Array
    """bool: whether the tie rule chose it."""
    label_probability: Array
    """float64: the probability of the true class; 0 if that is unseen or unknown."""
    label_rank: Array
    """int32: how many classes come before the true one; NO_RANK if it got no vote."""
    probabilities: Array
    """float64 (rows, classes) on request; otherwise it has no rows."""
    margin: Array
    """float64, of two classes' logits: the second's less the first's. Otherwise it is empty."""


def decide(
    scores: Votes | Logits, truth: Array, classes: int, resources: Resources, *, probabilities: bool
) -> Decision:
    """`truth` holds class indexes. One outside 0 to `classes` - 1 is unknown or unseen."""
    count = len(truth)
    truth = np.array(truth, np.int32)
    has_margin = classes == 2 and isinstance(scores, Logits) and not scores.are_probabilities
    decision = Decision(
        prediction=np.empty(count, np.int32),
        confidence=np.empty(count),
        tied=np.empty(count, np.bool_),
        label_probability=np.empty(count),
        label_rank=np.empty(count, np.int32),
        probabilities=np.zeros((count if probabilities else 0, classes)),
        margin=np.empty(count if has_margin else 0),
    )

    def decide_part(part: slice) -> None:
        if isinstance(scores, Votes):
            _decide_votes(scores, truth, part.start, part.stop, decision)
        else:
            block = loadable(scores.block(part))
            _decide_logits(block, scores.are_probabilities, truth, part.start, decision)
            if has_margin:
                np.subtract(block[:, 1], block[:, 0], out=decision.margin[part], dtype=np.float64)

    most = 2**16 if isinstance(scores, Votes) else max(24, min(2**14, 240_000 // classes))
    resources.map(decide_part, resources.batches(count, most, least=min(most, 1024)))
    return decision


@inline
def leader(classes: Array, weights: Array, count: int, first_wins: bool) -> tuple[int, bool]:
    """The slot that wins one row's vote, and whether another slot has as much weight."""
    best, tied = 0, False
    for slot in range(1, count):
        if weights[slot] > weights[best]:
            best = slot
            tied = False
        elif weights[slot] == weights[best]:
            tied = True
            if not first_wins and classes[slot] < classes[best]:
                best = slot
    return best, tied


@kernel
def _decide_votes(votes: Votes, truth: Array, start: int, stop: int, into: Decision) -> None:
    for row in range(start, stop):
        classes, weights = votes.classes[row], votes.weights[row]
        count, weight_sum = votes.counts[row], votes.totals[row]
        best, into.tied[row] = leader(classes, weights, count, votes.first_listed_wins)
        into.prediction[row] = classes[best]
        into.confidence[row] = weights[best] / weight_sum
        true_slot = 0
        true_weight = 0.0
        ahead = 0
        for slot in range(count):
            if classes[slot] == truth[row]:
                true_slot = slot
                true_weight = weights[slot]
        for slot in range(count):
            wins_tie = slot < true_slot if votes.first_listed_wins else classes[slot] < truth[row]
            ahead += (weights[slot] > true_weight) | ((weights[slot] == true_weight) & wins_tie)
            if len(into.probabilities):
                into.probabilities[row, classes[slot]] = weights[slot] / weight_sum
        into.label_probability[row] = true_weight / weight_sum
        into.label_rank[row] = ahead if true_weight > 0 else NO_RANK


@kernel
def _decide_logits(
    scores: Array, are_probabilities: bool, truth: Array, first_row: int, into: Decision
) -> None:
    """Two passes over each row: one for its top score, and one for everything else."""
    classes = scores.shape[1]
    doubles = into.confidence
    for place in range(len(scores)):
        row = first_row + place
        start = place * classes
        known = 0 <= truth[row] < classes
        label = truth[row] if known else 0
        top = lanes.greatest_score(scores, start, classes, doubles)
        level = load1(scores, start + label)
        best = 0
        leaders = 0
        ahead = 0
        sums = label_shares = splat(0.0)
        for at in range(0, classes, 8):
            shares = values = lanes.load_scores(scores, start + at, classes - at, doubles)
            leading = lanes.at_least(values, top)
            if leading and not leaders:
                best = at + lowest_bit(leading)
            leaders += count_bits(leading)
            before_label = (1 << min(max(label - at, 0), 8)) - 1
            above = ~at_most(values, level) & 0xFF
            ahead += count_bits(above | (lanes.at_least(values, level) & before_label))
            if not are_probabilities:
                shares = lanes.exponential(values - splat(top))
                sums = sums + shares
                label_shares = label_shares + (shares - lanes.zero_lane(shares, label - at))
            if len(into.probabilities):
                lanes.store_part(into.probabilities, row * classes + at, classes - at, shares)
        if not are_probabilities:
            share_sum = total(sums)
            top = 1 / share_sum
            level = total(label_shares) / share_sum
            for column in range(classes if len(into.probabilities) else 0):
                into.probabilities[row, column] /= share_sum
        into.prediction[row] = best
        into.confidence[row] = top
        into.tied[row] = leaders > 1
        into.label_probability[row] = level if known else 0.0
        into.label_rank[row] = ahead if known else NO_RANK
