"""Commands about workers."""

import re

import click

from shardscore import api
from shardscore.cli import options as shared
from shardscore.cli.options import cluster, setting
from shardscore.cli.show import show
from shardscore.errors import InputError
from shardscore.jobs.reports.text import counted, table
from shardscore.storage import open_store
from shardscore.workers.logs import log_to_stderr


@click.command()
@click.option(
    "--count", type=int, metavar="N", help="Workers to run. [default: one for each GPU, or 1]"
)
@click.option("--autoscale", metavar="MIN,MAX", help="Follow the backlog between these counts.")
@shared.device_option
@shared.settings_options
def worker(count: int | None, autoscale: str | None, device: str) -> None:
    """Run workers on this host until stopped. They also fire schedules.

    \b
    Examples:
      shardscore worker --count 4
      shardscore worker --autoscale 0,8 --store s3://bucket/scores
    """
    from shardscore.jobs.dispatch.broker import Broker
    from shardscore.workers.cluster.supervisor import Supervisor

    sizes = None if count is None else (count, count)
    if autoscale is not None:
        if count is not None or not (match := re.fullmatch(r"(\d+), ?(\d+)", autoscale)):
            raise InputError("Give either --count N or --autoscale MIN,MAX, as in --autoscale 0,8.")
        sizes = int(match[1]), int(match[2])
    log_to_stderr()
    Supervisor(Broker(setting("broker"), open_store(setting("store"))), device, sizes).run()


@click.command()
@click.argument("count", type=int)
@shared.settings_options
def scale(count: int) -> None:
    """Set the number of workers, shared among the running fleets."""
    shares = api.scale(count, **cluster())
    show(shares, "\n".join(f"Fleet {name}: {counted(n, 'worker')}" for name, n in shares.items()))


@click.command("workers")
@shared.settings_options
def list_workers() -> None:
    """List the live workers."""
    workers = api.list_workers(**cluster())
    rows = [
        (
            w["name"],
            w["host"],
            w["device"],
            w["step"] or "idle",
            (r := w["rows_per_second"]) and f"{r:,.0f}",
        )
        for w in workers
    ]
    show(workers, table([("worker", "host", "device", "step", "rows/s"), *rows]))


COMMANDS = (worker, scale, list_workers)
