"""Which of two classes is the positive one."""

import shlex
from collections.abc import Sequence

from shardscore.errors import InputError
from shardscore.jobs.evaluate.requirements import check_requirements, parse_requirement
from shardscore.jobs.labels import greater_class, match_classes
from shardscore.jobs.manifest import Setup
from shardscore.jobs.reports.text import listed
from shardscore.storage.columns import label_text


def positive_class(setup: Setup, support: Sequence[int] = (0, 0)) -> tuple[int, bool]:
    """Its index, and whether more than its rarity shows it. `support` is each class's rows."""
    two, reading = setup.model.classes.values, setup.model.reading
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
    spec, classes = setup.spec, setup.model.classes.values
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
