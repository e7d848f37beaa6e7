"""From any model's scores to its answer, and to where the true class stands among those scores."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import inline, kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.prediction import Logits, Votes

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


def decide(
    scores: Votes | Logits, truth: Array, classes: int, resources: Resources, *, probabilities: bool
) -> Decision:
    """`truth` holds class indexes. One outside 0 to `classes` - 1 is unknown or unseen."""
    count, truth = len(truth), np.array(truth, np.int32)
    decision = Decision(
        prediction=np.empty(count, np.int32),
        confidence=np.empty(count),
        tied=np.empty(count, np.bool_),
        label_probability=np.empty(count),
        label_rank=np.empty(count, np.int32),
        probabilities=np.zeros((count if probabilities else 0, classes)),
    )

    def decide_part(part: slice) -> None:
        if isinstance(scores, Votes):
            _decide_votes(scores, truth, part.start, part.stop, decision)
        else:
            into = Decision(*(column[part] for column in decision))
            _decide_logits(scores.block(part), scores.are_probabilities, truth[part], into)

    most = 2**16 if isinstance(scores, Votes) else max(16, min(2**12, 2**17 // classes))
    resources.map(decide_part, resources.batches(count, most, least=min(most, 1024)))
    return decision


@inline
def leader(classes: Array, weights: Array, count: int, first_wins: bool) -> tuple[int, bool]:
    """The slot that wins one row's vote, and whether another slot has as much weight."""
    best, tied = 0, False
    for slot in range(1, count):
        if weights[slot] > weights[best]:
            best, tied = slot, False
        elif weights[slot] == weights[best]:
            tied = True
            if not first_wins and classes[slot] < classes[best]:
                best = slot
    return best, tied


@kernel
def _decide_votes(votes: Votes, truth: Array, start: int, stop: int, into: Decision) -> None:
    for row in range(start, stop):
        classes, weights = votes.classes[row], votes.weights[row]
        count, total = votes.counts[row], votes.totals[row]
        best, into.tied[row] = leader(classes, weights, count, votes.first_listed_wins)
        into.prediction[row], into.confidence[row] = classes[best], weights[best] / total
        true_slot, true_weight, ahead = 0, 0.0, 0
        for slot in range(count):
            if classes[slot] == truth[row]:
                true_slot, true_weight = slot, weights[slot]
        for slot in range(count):
            wins_tie = slot < true_slot if votes.first_listed_wins else classes[slot] < truth[row]
            ahead += (weights[slot] > true_weight) | ((weights[slot] == true_weight) & wins_tie)
            if len(into.probabilities):
                into.probabilities[row, classes[slot]] = weights[slot] / total
        into.label_probability[row] = true_weight / total
        into.label_rank[row] = ahead if true_weight > 0 else NO_RANK


def _decide_logits(logits: Array, are_probabilities: bool, truth: Array, into: Decision) -> None:
    logits = shares = logits.astype(np.float64, copy=False)
    rows, classes = np.arange(len(logits)), logits.shape[1]
    into.prediction[:] = best = logits.argmax(axis=1)
    top = logits[rows, best][:, None]
    if not are_probabilities:
        shares = np.exp(logits - top)
        shares /= shares.sum(axis=1, keepdims=True)
    into.confidence[:], into.tied[:] = shares[rows, best], (logits == top).sum(axis=1) > 1
    known = (truth >= 0) & (truth < classes)
    true = np.where(known, truth, 0)
    level = logits[rows, true][:, None]
    ahead = (logits > level) | ((logits == level) & (np.arange(classes) < true[:, None]))
    into.label_rank[:] = np.where(known, ahead.sum(axis=1), NO_RANK)
    into.label_probability[:] = shares[rows, true] * known
    if len(into.probabilities):
        into.probabilities[:] = shares
