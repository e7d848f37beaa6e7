"""Schedules from Python: the same operations as `shardscore schedule`."""

import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from shardscore.errors import DamagedFileError, InputError, JobFailedError
from shardscore.jobs.job import Job, new_job_id
from shardscore.jobs.schedules import log
from shardscore.jobs.schedules.advance import advance, fire
from shardscore.jobs.schedules.definition import Definition
from shardscore.jobs.schedules.history import history_rows
from shardscore.jobs.schedules.log import Schedule
from shardscore.jobs.spec import clean_options, read_toml, with_absolute_paths
from shardscore.storage import open_store
from shardscore.storage.store import Location, Store

__all__ = ["accept", "add", "apply", "history", "list_all", "pause", "remove", "resume", "run_now"]

_OWN_KEYS = ("cron", "timezone", "notify_env", "keep")


def add(
    name: str,
    *,
    cron: str,
    timezone: str = "UTC",
    notify_env: str | None = None,
    keep: int | None = None,
    store: Location = None,
    **options: Any,
) -> dict[str, Any]:
    """Check a job's options and run it on a cron expression. Return the schedule's description."""
    schedule = Schedule(open_store(store), name)
    given = {"cron": cron, "timezone": timezone, "notify_env": notify_env, "keep": keep, **options}
    definition = _definition(schedule, given, Path())
    if schedule.definition not in (None, definition):
        raise InputError(
            f"The schedule {name} exists with other settings. Remove it first, or change it with "
            "`shardscore schedule apply`."
        )
    return _define(schedule, definition)


def apply(file: str | os.PathLike[str], *, store: Location = None) -> list[dict[str, Any]]:
    """Add or update the `[schedules.NAME]` tables of a TOML file. A second time does nothing."""
    tables, opened = read_toml(file).get("schedules"), open_store(store)
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise InputError(f"{file} must have a [schedules.NAME] table for each schedule.")
    checked = []
    for name, table in tables.items():
        try:
            schedule = Schedule(opened, name)
            checked.append((schedule, _definition(schedule, table, Path(file).parent)))
        except InputError as error:
            raise InputError(f"In [schedules.{name}] of {file}: {error}") from None
    return [_define(*pair) for pair in checked]


def _definition(schedule: Schedule, given: dict[str, Any], folder: Path) -> Definition:
    from shardscore.jobs.submit.submit import rehearse, resolve

    given = {key.replace("-", "_"): value for key, value in given.items()}
    own = {key: given.pop(key) for key in _OWN_KEYS if key in given}
    options = with_absolute_paths(clean_options(given), folder)
    for name in ("baseline", "model_from"):
        if options.get(name) == "latest":
            options[name] = Job.find(schedule.store, "latest").id
    try:
        options = msgspec.json.decode(msgspec.json.encode(options))
        definition = msgspec.convert(own | {"options": options}, Definition)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.") from None
    definition.check()
    if definition == schedule.definition:
        return definition
    today = definition.options_for(datetime.now(UTC), None)
    if any(map(definition.is_dated, ("train", "train_labels", "model_from"))):
        resolve(schedule.store, today)
    else:  # A dated test set, or an empty folder, may not have its rows yet.
        test = options.get("test", "")
        awaited = any(map(definition.is_dated, ("test", "test_labels")))
        awaited |= os.path.isdir(test) and not os.listdir(test)
        rehearse(schedule.store, today, with_test=not awaited)
    return definition


def _define(schedule: Schedule, definition: Definition) -> dict[str, Any]:
    _ = schedule.store.id
    while schedule.definition != definition:
        advance(schedule, now := datetime.now(UTC))
        schedule.append(log.Defined(definition, now))
    return _describe(schedule)


def _describe(schedule: Schedule) -> dict[str, Any]:
    assert schedule.definition
    slots = islice(schedule.definition.slots_after(datetime.now(UTC)), 3)
    return {
        "name": schedule.name,
        **msgspec.to_builtins(schedule.definition),
        "paused": schedule.paused,
        "pinned": schedule.pinned,
        "next": [slot.isoformat() for slot in slots],
    }


def list_all(*, store: Location = None) -> list[dict[str, Any]]:
    opened, described = open_store(store), []
    for name in log.schedule_names(opened):
        try:
            if (schedule := Schedule(opened, name)).definition:
                described.append(_describe(schedule))
        except DamagedFileError as error:
            logging.getLogger(__name__).warning("%s", error)
    return described


def _unknown(store: Store, name: str) -> InputError:
    return InputError(f"There is no schedule {name!r} in {store.location}. See `schedule list`.")


def _change(
    name: str, store: Location, event: Callable[[Schedule], log.Event], hold: str | None = None
) -> Schedule:
    """Account for the slots up to now, then append an event made from the state as it stands."""
    schedule = Schedule(open_store(store), name)
    while True:
        if schedule.definition is None:
            raise _unknown(schedule.store, name)
        advance(schedule, datetime.now(UTC), hold=hold)
        if schedule.definition and schedule.append(event(schedule)):
            return schedule


def pause(name: str, *, store: Location = None) -> None:
    """Skip the schedule's slots until it is resumed."""
    _change(name, store, lambda _: log.Paused(True), hold="the schedule was paused")


def resume(name: str, *, store: Location = None) -> None:
    _change(name, store, lambda _: log.Paused(False))


def remove(name: str, *, store: Location = None) -> None:
    """Stop the schedule for good. Its history stays readable, and its jobs stay until `gc`."""
    _change(name, store, lambda _: log.Removed(), hold="the schedule was removed")


def run_now(name: str, *, store: Location = None) -> str:
    """Submit a run outside the schedule's slots, and return its job id."""
    job_id = new_job_id()

    def claim(schedule: Schedule) -> log.Claimed:
        assert schedule.definition
        if schedule.current:
            raise JobFailedError(
                f"The last run of {name}, job {schedule.current.claim.job_id}, has not finished. "
                "Once `shardscore jobs` lists it, wait for it or cancel it."
            )
        now = datetime.now(UTC)
        return log.Claimed(now, job_id, schedule.definition.options_for(now, schedule.pinned), True)

    schedule = _change(name, store, claim, hold="a run was started by hand")
    fire(schedule, job_id)
    if (finish := schedule.runs[job_id].finish) and finish.error:
        raise InputError(finish.error)
    return job_id


def accept(name: str, job_id: str | None = None, *, store: Location = None) -> str:
    """Pin a run, by default the last that has an accuracy, as the baseline. Return its job id."""

    def pin(schedule: Schedule) -> log.Accepted:
        scored = [
            k for k, run in schedule.runs.items() if run.finish and run.finish.accuracy is not None
        ]
        if not scored or job_id not in (None, *scored):
            raise InputError(
                f"{name} has no such run with an accuracy. See `schedule history {name}`."
            )
        return log.Accepted(Job.find(schedule.store, job_id or scored[-1]).id)

    return str(_change(name, store, pin).pinned)


def history(name: str, *, store: Location = None) -> list[dict[str, Any]]:
    """A row for each slot and each run started by hand, oldest first."""
    schedule = Schedule(open_store(store), name)
    if schedule.length == 0:
        raise _unknown(schedule.store, name)
    return history_rows(schedule)
