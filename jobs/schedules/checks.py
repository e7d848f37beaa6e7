"""From what a user gave to a schedule's definition, refusing what could never run."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.options import clean_options, python_modules, with_absolute_paths
from shardscore.jobs.schedules.definition import Definition
from shardscore.jobs.schedules.log import Schedule

_OWN_KEYS = ("cron", "timezone", "notify_env", "keep")


def refuse_name(options: dict[str, Any]) -> None:
    if options.get("name") is not None:
        raise InputError("A schedule takes no --name: its jobs carry the schedule's own. Drop it.")


def checked_definition(schedule: Schedule, given: dict[str, Any], folder: Path) -> Definition:
    from shardscore.jobs.submit.resolve import resolve
    from shardscore.jobs.submit.submit import validate_submission

    given = {key.replace("-", "_"): value for key, value in given.items()}
    refuse_name(given)
    own = {key: given.pop(key) for key in _OWN_KEYS if key in given}
    options = with_absolute_paths(clean_options(given), folder)
    for name in ("baseline", "model_from"):
        if options.get(name) == "latest":
            options[name] = Job.find(schedule.store, "latest", name).id
    try:
        options = msgspec.json.decode(msgspec.json.encode(options))
        definition = msgspec.convert(own | {"options": options}, Definition)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.") from None
    definition.check()
    if definition == schedule.definition:
        return definition
    today = definition.options_for(datetime.now(UTC), None)
    if any(map(definition.is_dated, ("train", "train_labels", "model_from", "encoder"))):
        resolve(schedule.store, today)
    else:  # A dated test set, or an empty folder, may not have its rows yet.
        test = options.get("test", "")
        awaited = any(map(definition.is_dated, ("test", "test_labels")))
        awaited |= os.path.isdir(test) and not os.listdir(test)
        validate_submission(
            schedule.store, today, with_test=not awaited, allowed_python=python_modules(given)
        )
    return definition
