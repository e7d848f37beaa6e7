"""Telling a webhook that a run failed or a gate tripped. The URL is a secret, and stays one."""

import html
import os
import socket
import time
import urllib.error
import urllib.request

import msgspec

from shardscore.jobs.schedules.log import Run

_TRIES, _TIMEOUT_SECONDS = 3, 5


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET, without the alert."""

    def redirect_request(self, *_: object) -> None:
        return None


def deliver(name: str, run: Run, variable: str) -> str:
    """Post the alert, and return `delivered` or why it was not."""
    url, finish = os.environ.get(variable, "").strip(), run.finish
    if not url.startswith(("http://", "https://")):
        return f"undelivered: {variable} holds no http(s) URL on {socket.gethostname()}"
    assert finish
    what = f"failed. {finish.error}" if finish.error else f"tripped a gate. {finish.gate_message}"
    text = f"shardscore: the run of {name} for {run.claim.slot:%Y-%m-%d %H:%M} UTC {what}"
    body = {
        "text": html.escape(text, quote=False),  # Slack reads <...> as a link or a mention.
        "schedule": name,
        "slot": run.claim.slot,
        "job_id": run.claim.job_id,
        **msgspec.structs.asdict(finish),
    }
    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url, msgspec.json.encode(body), headers)
            urllib.request.build_opener(_NoRedirects).open(
                request, timeout=_TIMEOUT_SECONDS
            ).close()
            return "delivered"
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
        except Exception as error:  # Only the type is kept: a message may quote the URL.
            cause = type(getattr(error, "reason", error)).__name__
    return f"undelivered: {cause} after {_TRIES} tries"
