"""The table of measures, and the conditions on them that gates take."""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.labels import greater_class, match_classes
from shardscore.jobs.measures.counts import LEAST_PROBABILITY
from shardscore.jobs.measures.ranking import Areas
from shardscore.jobs.plan import Setup
from shardscore.jobs.spec import Group, JobSpec
from shardscore.storage.columns import label_text
from shardscore.storage.schema import Label
from shardscore.text import listed

_FORM = re.compile(r"(\w+)\s*(?::(.+))?([<>]=)\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)", re.S)


@dataclass
class Tally:
    """All that measures are worked out from. Each array has an entry for each class.

    Gates give it the rejected rows, which then count as wrong as they can be. One whose label could
    not be read counts against the class where that costs most.
    """

    support: Array
    claimed: Array
    """The predictions among the labelled rows."""
    correct: Array
    loss: float | None
    """The sum over the labelled rows."""
    areas: Callable[[int, int], Areas] | None
    """With two classes: from the further negatives that rank first, and positives never found."""
    positive: int
    rejected: Array
    """Its last entry is for those without a label."""

    @property
    def rows(self) -> int:
        return int(self.support.sum() + self.rejected.sum())

    def true_rows(self, unknown: int) -> Array:
        rows = self.support + self.rejected[:-1]
        return np.asarray(rows + unknown * (rows > 0))


def _shares(parts: Array, wholes: Array) -> Array:
    return np.asarray(parts / np.where(wholes > 0, wholes, np.nan))


def _recall(tally: Tally, unknown: int) -> Array:
    return _shares(tally.correct, tally.true_rows(unknown))


def _precision(tally: Tally, unknown: int) -> Array:
    """Any other class's rejected row could have been taken for this one."""
    return _shares(tally.correct, tally.claimed + tally.rejected.sum() - tally.rejected[:-1])


def _f1(tally: Tally, unknown: int) -> Array:
    return _shares(2 * tally.correct, tally.true_rows(unknown) + tally.claimed)


def _macro(per_class: Callable[[Tally, int], Array], tally: Tally, unknown: int) -> float:
    values = per_class(tally, 0)
    worst_cost = np.nanmax(values - per_class(tally, unknown))
    return float((np.nansum(values) - worst_cost) / np.count_nonzero(~np.isnan(values)))


def _log_loss(tally: Tally, unknown: int) -> float:
    if tally.loss is None:
        return math.nan
    return (tally.loss - math.log(LEAST_PROBABILITY) * int(tally.rejected.sum())) / tally.rows


def _area(name: str, tally: Tally, unknown: int) -> float:
    if tally.areas is None:
        return math.nan
    negatives, positives = tally.rejected[[1 - tally.positive, tally.positive]].tolist()
    either_way = (
        tally.areas(negatives + unknown, positives),
        tally.areas(negatives, positives + unknown),
    )
    return min(float(getattr(areas, name)) for areas in either_way)


class Measure(NamedTuple):
    title: str
    of: Callable[[Tally, int], Any]
    """From a tally and its rejected rows without a label. NaN where it is undefined."""
    per_class: bool = False
    lower_is_better: bool = False
    needs_scores: bool = False
    needs_two_classes: bool = False
    needs_positive: bool = False

    def value(self, tally: Tally) -> Any:
        """None where it is undefined. A measure for each class gives a list."""
        shape = tally.support.shape if self.per_class else ()
        values = (
            self.of(tally, int(tally.rejected[-1]))
            if tally.support.any()
            else np.full(shape, np.nan)
        )
        return np.where(np.isnan(values), cast(Any, None), values).tolist()


MEASURES = {
    "accuracy": Measure("Accuracy", lambda tally, _: tally.correct.sum() / tally.rows),
    "balanced_accuracy": Measure("Balanced accuracy", partial(_macro, _recall)),
    "macro_f1": Measure("Macro F1", partial(_macro, _f1)),
    "roc_auc": Measure(
        "ROC-AUC", partial(_area, "roc_auc"), needs_scores=True, needs_two_classes=True
    ),
    "average_precision": Measure(
        "Average precision",
        partial(_area, "average_precision"),
        needs_scores=True,
        needs_two_classes=True,
        needs_positive=True,
    ),
    "log_loss": Measure("Log loss", _log_loss, lower_is_better=True, needs_scores=True),
    "precision": Measure("Precision", _precision, per_class=True),
    "recall": Measure("Recall", _recall, per_class=True),
    "f1": Measure("F1", _f1, per_class=True),
}


class Requirement(NamedTuple):
    """A condition of `--require`, such as `recall:malignant>=0.9`."""

    measure: Measure
    label: str | None
    bound: float

    def value(self, tally: Tally, classes: list[Label]) -> float | None:
        found = self.measure.value(tally)
        if self.label is not None:
            (index,), _ = match_classes([self.label], classes)
            found = found[index] if index < len(classes) else None
        return cast(float | None, found)


def parse_requirement(text: str) -> Requirement:
    if not (match := _FORM.fullmatch(text.strip())):
        raise InputError(
            f"`--require {text!r}` is not of the form 'MEASURE>=X', such as 'macro_f1>=0.9'. In a "
            "shell, put it in quotes."
        )
    name, label, sign, bound = match.groups()
    if (measure := MEASURES.get(name)) is None or measure.per_class == (label is None):
        known = [name + ":CLASS" * one.per_class for name, one in MEASURES.items()]
        raise InputError(f"`--require {text!r}` has an unknown measure. Use {', '.join(known)}.")
    requirement = Requirement(measure, label and label.strip(), float(bound))
    if sign != (right_sign := "<=" if measure.lower_is_better else ">="):
        raise InputError(f"`--require {text!r}` would pass a worse model. Write {right_sign}.")
    if requirement.bound > 1 and not measure.lower_is_better:
        raise InputError(f"`--require {text!r}` can never hold. Give a fraction, such as 0.95.")
    return requirement


def check_requirements(spec: JobSpec, classes: list[Label]) -> None:
    """Refuse what could never be judged. While the `classes` are unknown, pass an empty list."""
    for text in spec.require:
        requirement = parse_requirement(text)
        if requirement.measure.needs_scores and not Group.SCORED.applies(spec):
            raise InputError(f"`--require {text}` needs scores. Name their columns with --scores.")
        if not classes:
            continue
        if requirement.label is not None and match_classes([requirement.label], classes)[1]:
            raise InputError(
                f"`--require {text!r}` names no class of the model. Its classes are "
                f"{listed(classes, 20)}."
            )
        if requirement.measure.needs_two_classes and len(classes) != 2:
            raise InputError(
                f"`--require {text!r}` is for two classes, and the model has {len(classes):,}. "
                "Use balanced_accuracy or macro_f1."
            )


def positive_class(setup: Setup, support: Sequence[int] = (0, 0)) -> tuple[int, bool]:
    """Its index, and whether more than its rarity shows it. `support` is each class's rows."""
    two = setup.model.classes.values
    reading = setup.model.reading
    if setup.spec.positive is not None:
        return match_classes([setup.spec.positive], two)[0][0], True
    lone = reading.lone_class if reading else None
    if lone is not None and support[lone] <= support[1 - lone]:
        return lone, True
    if (greater := greater_class(two)) is not None:
        return two.index(greater), True
    return int(support[1] <= support[0]), False


def check_positive(setup: Setup, support: Sequence[int] = (0, 0)) -> None:
    """Refuse a `--positive` that cannot hold, and ask for one if a gate depends on it."""
    spec = setup.spec
    classes = setup.model.classes.values
    if spec.positive is not None and len(classes) != 2:
        raise InputError(f"--positive is for two classes, and there are {len(classes):,}. Drop it.")
    if spec.positive is not None and match_classes([spec.positive], classes)[1]:
        raise InputError(
            f"`--positive {spec.positive}` names no class. They are {listed(classes)}."
        )
    measures = [parse_requirement(text).measure for text in spec.require]
    if (
        any(measure.needs_positive for measure in measures)
        and not positive_class(setup, support)[1]
    ):
        first, second = (shlex.quote(label_text(label)) for label in classes)
        raise InputError(
            "A gate on average precision depends on which class is the positive one. Pass "
            f"`--positive {first}` or `--positive {second}`."
        )


def check_gates(setup: Setup) -> None:
    """Refuse gates that could never be judged."""
    check_requirements(setup.spec, setup.model.classes.values)
    if setup.model.classes.values:
        check_positive(setup)
