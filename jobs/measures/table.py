"""The table of measures, and the conditions on them that gates take."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from shardscore.errors import InputError
from shardscore.jobs.labels import greater_class, match_classes
from shardscore.jobs.plan import Setup
from shardscore.jobs.spec import JobSpec
from shardscore.storage.columns import label_text
from shardscore.storage.schema import Label
from shardscore.text import listed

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
        raise InputError(f"--positive {spec.positive} names no class. They are {listed(classes)}.")
    measures = {parse_requirement(text).measure for text in spec.require}
    if "average_precision" in measures and not positive_class(setup, support)[1]:
        first, second = (shlex.quote(label_text(label)) for label in classes)
        raise InputError(
            "A gate on average precision depends on which class is the positive one. Pass "
            f"--positive {first} or --positive {second}."
        )


def check_gates(setup: Setup) -> None:
    """Refuse gates that could never be judged. This waits until the classes are known."""
    if setup.model.classes.values:
        check_requirements(setup.spec, setup.model.classes.values)
        check_positive(setup)
