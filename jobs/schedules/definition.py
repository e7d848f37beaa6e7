"""What a schedule asks for, and when its slots fall."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from shardscore.errors import InputError, NewerFormatError
from shardscore.jobs.spec import DATA_OPTIONS, JobSpec, Options

PINNED = "pinned"
_NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}
_NICKNAMES |= {"@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *"}
_DATE = re.compile(r"\{date(?::([^{}]+))?\}")


def require_known(options: Options) -> None:
    """A run with a newer release's options is left to that release, instead of being failed."""
    if unknown := options.keys() - set(JobSpec.__struct_fields__):
        raise NewerFormatError(
            f"This shardscore knows no option {min(unknown)!r}. Upgrade shardscore on this machine."
        )


class Definition(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cron: str
    timezone: str = "UTC"
    options: dict[str, Any]
    notify_env: str | None = None
    keep: int | None = None

    def check(self) -> None:
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise InputError(
                f"`--timezone {self.timezone}` is unknown. Use a name such as Europe/Paris or UTC."
            ) from None
        try:
            next(self.slots_after(datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            raise InputError(
                f"`--cron {self.cron!r}` cannot be used: {str(error) or 'it never fires'}. Give "
                "minute, hour, day, month and weekday in quotes, as in '0 2 * * *'."
            ) from None
        if self.notify_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.notify_env):
            raise InputError(
                "--notify-env takes the name of a variable, not the URL that it holds."
            )
        if self.keep is not None and self.keep < 1:
            raise InputError("--keep must be at least 1.")

    def slots_after(self, moment: datetime) -> Iterator[datetime]:
        """In UTC. A fixed local time fires once a day, whichever way the clocks change."""
        cron = _NICKNAMES.get(self.cron, self.cron)
        start = (moment.astimezone(UTC) - timedelta(minutes=1)).astimezone(ZoneInfo(self.timezone))
        # cronsim keeps that rule only without a field of seconds, so those are added here.
        seconds = sorted(CronSim(cron, start).seconds)
        for minute in CronSim(" ".join(cron.split()[-5:]), start):
            slots = (minute.astimezone(UTC) + timedelta(seconds=second) for second in seconds)
            yield from (slot for slot in slots if slot > moment)

    def is_dated(self, option: str) -> bool:
        return bool(_DATE.search(self.options.get(option) or ""))

    def options_for(self, slot: datetime, pinned: str | None) -> Options:
        """The job's options, with the slot's local date in its paths and the baseline filled in."""
        require_known(self.options)
        local = slot.astimezone(ZoneInfo(self.timezone))
        options = dict(self.options)
        for name in filter(self.is_dated, (*DATA_OPTIONS, "model_from", "encoder")):
            options[name] = _DATE.sub(lambda m: local.strftime(m[1] or "%Y-%m-%d"), options[name])
        if options.get("baseline") == PINNED:
            options["baseline"] = pinned
            if pinned is None:
                options.pop("max_drop", None)
                options.pop("max_drift", None)
        return options
