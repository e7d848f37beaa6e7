"""Telling a webhook that a run failed or a gate tripped. The URL is a secret, and stays one."""

import html
import os
import secrets
import socket
import time
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any

import msgspec
from tenacity import retry, stop_after_attempt, wait_incrementing

from shardscore.errors import BrokerError, InputError, ShardscoreError
from shardscore.jobs.schedules.advance import run_row
from shardscore.jobs.schedules.log import Run, Schedule
from shardscore.workers.broker import Broker

_DELIVERED = "delivered"
_TRIES, _TIMEOUT_SECONDS = 3, 5
_TRIAL_SECONDS = 30


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET, without the alert."""

    def redirect_request(self, *_: object) -> None:
        return None


def webhook_variables() -> list[str]:
    """The names of this process's variables that hold an http(s) URL."""
    schemes = "http://", "https://"
    return [name for name, value in os.environ.items() if value.strip().startswith(schemes)]


def fleets_with(broker: Broker, variable: str) -> list[str]:
    return [fleet.name for fleet in broker.members("fleet") if variable in fleet.webhooks]


@retry(stop=stop_after_attempt(_TRIES), wait=wait_incrementing(1, 1), reraise=True)
def _post_json(url: str, body: bytes) -> None:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def _post(variable: str, text: str, details: dict[str, Any]) -> str:
    """Return `delivered`, or why the alert was not."""
    if variable not in webhook_variables():
        return f"undelivered: {variable} holds no http(s) URL on {socket.gethostname()}"
    text = html.escape(f"shardscore: {text}", quote=False)  # Slack reads <...> as a mention.
    try:
        _post_json(os.environ[variable].strip(), msgspec.json.encode({"text": text, **details}))
    except urllib.error.HTTPError as error:
        cause = f"HTTP {error.code}"
    except Exception as error:  # Only the type is kept: a message may quote the URL.
        cause = type(getattr(error, "reason", error)).__name__
    else:
        return _DELIVERED
    return f"undelivered: {cause} after {_TRIES} tries"


def deliver(schedule: Schedule, run: Run, variable: str) -> str:
    assert run.finish
    row = run_row(schedule, run, run.finish)
    what = "failed" if run.finish.error else "tripped a gate"
    text = f"the run of {schedule.name} for {run.claim.slot:%Y-%m-%d %H:%M} UTC {what}."
    details = row | {"schedule": schedule.name, "slot": run.claim.slot}
    del details["alert"]
    return _post(variable, f"{text} {row['reason']}", details)


class Trial(msgspec.Struct):
    """A request that a supervisor post a test alert, since it is the one that has the URL."""

    schedule: str
    token: str


def _post_trial(schedule: Schedule) -> str:
    assert schedule.definition
    text = f"this is a test of the alert for {schedule.name}. Nothing is wrong."
    details = {"schedule": schedule.name, "name": schedule.name, "state": "test"}
    return _post(str(schedule.definition.notify_env), text, details)


def _ask_for_trial(broker: Broker, fleet: str, schedule: Schedule) -> str:
    trial = Trial(schedule.name, secrets.token_hex(8))
    deadline = time.monotonic() + _TRIAL_SECONDS
    broker.notices.put(f"alert-trial:{fleet}", trial, _TRIAL_SECONDS)
    while time.monotonic() < deadline:
        if result := broker.notices.take(f"alert-result:{trial.token}", str):
            return result
        time.sleep(0.1)
    return f"undelivered: the fleet did not answer in {_TRIAL_SECONDS} s"


def try_alert(broker: Broker, schedule: Schedule) -> str:
    """Post a test from a fleet that has the URL, or else from here. Return who posted it."""
    assert schedule.definition
    if (variable := schedule.definition.notify_env) is None:
        raise InputError(f"The schedule {schedule.name} has no alert. Give it --notify-env.")
    fleets = []
    with suppress(BrokerError):
        fleets = fleets_with(broker, variable)
    if fleets:
        sender = f"fleet {fleets[0]}"
        result = _ask_for_trial(broker, fleets[0], schedule)
    elif variable in webhook_variables():
        sender = f"this process, since no running worker has a URL in {variable}"
        result = _post_trial(schedule)
    else:
        raise InputError(
            f"No running worker has a URL in the variable {variable}. Set it for "
            "`shardscore worker`."
        )
    if result != _DELIVERED:
        raise ShardscoreError(f"The test alert was {result}. It was sent by {sender}.")
    return sender


def requested_trial(broker: Broker, fleet: str) -> Trial | None:
    return broker.notices.take(f"alert-trial:{fleet}", Trial)


def answer_trial(broker: Broker, trial: Trial) -> None:
    result = _post_trial(Schedule(broker.store, trial.schedule))
    broker.notices.put(f"alert-result:{trial.token}", result, _TRIAL_SECONDS)
