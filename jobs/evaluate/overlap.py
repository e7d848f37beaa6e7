"""Telling whether a job was tested on its own training rows, by their content."""

import numpy as np

from shardscore.jobs.evaluate.counts import Counts, content_hash
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.stored import load_rows

_CHANCE = 1e-6
_UNSEEN_ROWS = 20  # Assumed beside the training set, so that a tiny one proves nothing.


def is_tested_on_training(job: Job, counts: Counts) -> bool:
    """True for the training set itself, in any order, and for rows that must be drawn from it.

    That every test row repeats a training row is not enough: with few distinct rows, as in a table
    of categories, fresh data does so too.
    """
    model, totals = job.model, counts.totals
    labelled = totals.get("labelled", 0)
    if job.spec.scores_itself or model.training is None or not labelled:
        return False
    held_out = model.unsampled_rows + (model.validation.count if model.validation else 0)
    test_rows = totals["scored"] + sum(counts.reasons.values())
    same_size = test_rows == model.training.count + held_out + model.dropped_rows
    repeats = totals.get("repeat_labelled")  # None if the model does not look for them.
    if not (same_size if repeats is None else labelled - repeats <= held_out):
        return False
    from shardscore.models.fingerprints import fingerprints

    stored = [load_rows(job, rows) for rows in (model.training, model.validation) if rows]
    prints = [fingerprints(features) for features, _ in stored]
    if same_size and "content" in totals:
        content = content_hash(np.concatenate(prints), np.concatenate([y for _, y in stored]))
        if content == totals["content"] % 2**64:
            return True
    whole_sample = same_size and model.unsampled_rows > 0  # Not stored, so not in the hash.
    if not repeats or repeats < (model.training.count if whole_sample else labelled):
        return False
    # By Good and Turing, a fresh row is new about as often as a training row is the only one of
    # its kind.
    _, copies = np.unique(prints[0], return_counts=True)
    chance_of_new = np.count_nonzero(copies == 1) / (model.training.count + _UNSEEN_ROWS)
    return bool((1 - chance_of_new) ** min(repeats, len(copies)) < _CHANCE)
