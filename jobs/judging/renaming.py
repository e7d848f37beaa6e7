"""The renaming test: whether outputs whose classes were assumed are really other classes.

It finds the renaming of the outputs with the best balanced accuracy. That is a doubt if its gain
beats the same gain on each of many shuffles of the labels.
"""

import math

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.job import JOB_ID
from shardscore.jobs.judging.metrics import MOST_MATRIX_CLASSES
from shardscore.jobs.labels import classes_option
from shardscore.jobs.measures.counts import Counts
from shardscore.jobs.reports.schema import Renaming
from shardscore.jobs.results import Results
from shardscore.models.own.usage import UNCHECKED
from shardscore.storage.columns import label_text
from shardscore.text import listed

_SHUFFLES = 999
_SHUFFLED_ROWS, _LEAST_ROWS_OF_A_CLASS = 20_000, 25  # More would only take longer.
_DEVIATIONS = 3.1  # As rare as beating all those shuffles.
_LONGEST_LINE = 800


def renaming_doubt(results: Results, counts: Counts, roc_auc: float | None) -> Renaming | None:
    reading = results.job.model.reading
    classes = results.classes
    if (
        reading is None
        or reading.evidence not in (None, "--positive", UNCHECKED)
        or len(classes) > MOST_MATRIX_CLASSES
    ):
        return None
    outputs = len(reading.output_of_class)
    confusion = np.zeros((len(classes) + 1) * outputs, np.int64)
    pairs = counts.score_pairs or counts.pairs
    confusion[list(pairs)] = list(pairs.values())
    confusion = confusion.reshape(-1, outputs)[1:]  # Less the rows without a label.
    recalls = _recalls(confusion)
    could_gain = recalls.trace() < recalls.max(axis=1).sum() - 1e-9
    if could_gain and _is_beyond_chance(confusion):
        present = np.count_nonzero(confusion.any(axis=1))
        best = _best_renaming(recalls)
        measure = "a balanced accuracy"
        before = recalls.trace() / present
        after = (recalls.trace() + _gain(recalls)) / present
    elif roc_auc is not None and _is_under_chance(roc_auc, *confusion.sum(axis=1).tolist()):
        best = np.array([1, 0])
        measure = "a ROC-AUC"
        before = roc_auc
        after = 1 - roc_auc
    else:
        return None

    class_of_output = np.argsort(reading.answer_of_class or reading.output_of_class)
    unchanged = [classes[at] for at in class_of_output]
    renamed = [classes[at] for at in best[class_of_output]]
    lines = classes_option(renamed), classes_option(unchanged)
    remedy = f"Pass {lines[0]} to rename them, or {lines[1]} if they are right."
    if len(lines[0]) > _LONGEST_LINE or any("," in label_text(label) for label in renamed):
        remedy = (
            "List them in their true order in a file, one to a line, and pass it to --classes. "
            "The best order is under doubt in the job's report.json."
        )
    if reading.evidence == UNCHECKED or JOB_ID.fullmatch(results.job.spec.model_from or ""):
        remedy = "That order is an earlier job's. Start a job that names the model or file itself."
    elif reading.lone_class is not None and results.job.plan.test_layout.predictions:
        remedy += " If it is the prediction's own confidence, pass `--model-scores confidence`."
    finding = (
        f"The scores were taken for the classes {listed(unchanged)} in order, which gives "
        f"{measure} of {before:.1%}. Under other names they give {after:.1%}."
    )
    return {"message": f"{finding} {remedy}", "classes": renamed}


def _is_under_chance(roc_auc: float, rows: int, other_rows: int) -> bool:
    """By Mann and Whitney's test, for scores that all fall on one side of the threshold."""
    deviation = math.sqrt((rows + other_rows + 1) / (12 * rows * other_rows))
    return roc_auc < 0.5 - _DEVIATIONS * deviation


def _recalls(confusion: Array) -> Array:
    return np.asarray(confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1))


def _best_renaming(recalls: Array) -> Array:
    """The class for each output. An output keeps its own unless another is better."""
    from scipy.optimize import linear_sum_assignment

    return np.asarray(linear_sum_assignment((recalls + 1e-9 * np.eye(*recalls.shape)).T, True)[1])


def _gain(recalls: Array) -> float:
    best = recalls[_best_renaming(recalls), np.arange(recalls.shape[1])]
    return float(best.sum() - recalls.trace())


def _is_beyond_chance(confusion: Array) -> bool:
    random = np.random.default_rng(0)
    most = max(_LEAST_ROWS_OF_A_CLASS, _SHUFFLED_ROWS // len(confusion))
    sample = np.array(
        [random.multivariate_hypergeometric(c, min(most, c.sum())) for c in confusion]
    )
    truth, chosen = np.divmod(np.repeat(np.arange(sample.size), sample.ravel()), sample.shape[1])
    level = _gain(_recalls(sample)) - 1e-9
    for _ in range(_SHUFFLES):
        cells = np.bincount(truth * sample.shape[1] + random.permutation(chosen), None, sample.size)
        recalls = _recalls(cells.reshape(sample.shape))
        # No renaming beats each class's best output, which is far quicker to find.
        if recalls.max(axis=1).sum() - recalls.trace() >= level and _gain(recalls) >= level:
            return False
    return True
