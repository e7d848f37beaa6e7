"""The conditions of `--require`, such as `recall:malignant>=0.9`."""

import re
from typing import NamedTuple

from shardscore.errors import InputError
from shardscore.jobs.labels import match_classes
from shardscore.jobs.reports.text import listed
from shardscore.jobs.spec import JobSpec
from shardscore.storage.schema import Label

CLASS_MEASURES = ("recall", "precision", "f1")
RANKING_MEASURES = ("roc_auc", "average_precision")
_JOB_MEASURES = ("accuracy", "balanced_accuracy", "macro_f1", *RANKING_MEASURES, "log_loss")
_FORM = re.compile(r"(\w+)\s*(?::(.+))?([<>]=)\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d{1,2})?)", re.S)


class Requirement(NamedTuple):
    measure: str
    label: str | None
    bound: float

    @property
    def is_upper_bound(self) -> bool:
        return self.measure == "log_loss"

    @property
    def needs_scores(self) -> bool:
        return self.measure in (*RANKING_MEASURES, "log_loss")

    def class_index(self, classes: list[Label]) -> int | None:
        (index,), _ = match_classes([str(self.label)], classes)
        return index if index < len(classes) else None


def parse_requirement(text: str) -> Requirement:
    if not (match := _FORM.fullmatch(text.strip())):
        raise InputError(
            f"--require {text!r} is not of the form 'MEASURE>=X', such as 'macro_f1>=0.9'. In a "
            "shell, put it in quotes."
        )
    measure, label, sign, bound = match.groups()
    if measure not in (_JOB_MEASURES if label is None else CLASS_MEASURES):
        known = [*_JOB_MEASURES, *(f"{name}:CLASS" for name in CLASS_MEASURES)]
        raise InputError(f"--require {text!r} has an unknown measure. Use {', '.join(known)}.")
    requirement = Requirement(measure, label and label.strip(), float(bound))
    if sign != (right_sign := "<=" if requirement.is_upper_bound else ">="):
        raise InputError(f"--require {text!r} would pass a worse model. Write {right_sign}.")
    if requirement.bound > 1 and not requirement.is_upper_bound:
        raise InputError(f"--require {text!r} can never hold. Give a fraction, such as 0.95.")
    return requirement


def check_requirements(spec: JobSpec, classes: list[Label]) -> None:
    """Refuse what could never be judged. While the `classes` are unknown, pass an empty list."""
    for text in spec.require:
        requirement = parse_requirement(text)
        if not classes:
            continue
        if requirement.label is not None and requirement.class_index(classes) is None:
            raise InputError(
                f"--require {text!r} names no class of the model. Its classes are "
                f"{listed(classes, 20)}."
            )
        if requirement.measure in RANKING_MEASURES and len(classes) != 2:
            raise InputError(
                f"--require {text!r} is for two classes, and the model has {len(classes):,}. "
                "Use balanced_accuracy or macro_f1."
            )
