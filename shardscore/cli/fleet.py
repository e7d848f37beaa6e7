"""Commands about workers."""

import re
from contextlib import nullcontext

import click

from shardscore import api
from shardscore.cli import options as shared
from shardscore.cli.options import cluster, setting
from shardscore.cli.show import show
from shardscore.errors import InputError
from shardscore.storage import open_store
from shardscore.text import counted, table
from shardscore.workers.logs import LOG_FORMATS, log_to_stderr


@click.command()
@click.option(
    "--count", type=int, metavar="N", help="Workers to run. [default: one for each GPU, or 1]"
)
@click.option("--autoscale", metavar="MIN,MAX", help="Follow the backlog between these counts.")
@shared.device_option
@click.option(
    "--allow-python",
    multiple=True,
    metavar="MODULE",
    help="A module that jobs may import, as python:MODULE:NAME. Repeatable. [default: none]",
)
@click.option(
    "--metrics",
    metavar="[HOST:]PORT",
    help="Serve /metrics for Prometheus, and /healthz. [default host: 127.0.0.1]",
)
@click.option(
    "--log-format",
    type=click.Choice(LOG_FORMATS),
    envvar="SHARDSCORE_LOG_FORMAT",
    help="[default: $SHARDSCORE_LOG_FORMAT, or json with --json, or text]",
)
@shared.settings_options
def worker(
    count: int | None,
    autoscale: str | None,
    device: str,
    allow_python: tuple[str, ...],
    metrics: str | None,
    log_format: str | None,
) -> None:
    """Run workers on this host until stopped. They also fire schedules.

    \b
    Examples:
      shardscore worker --count 4
      shardscore worker --autoscale 0,8 --store s3://bucket/scores
    """
    from shardscore.workers.broker import Broker
    from shardscore.workers.cluster.metrics import serving_metrics
    from shardscore.workers.cluster.processes import WorkerSettings
    from shardscore.workers.cluster.supervisor import Supervisor

    sizes = None if count is None else (count, count)
    if autoscale is not None:
        if count is not None or not (match := re.fullmatch(r"(\d+), ?(\d+)", autoscale)):
            raise InputError("Give either --count N or --autoscale MIN,MAX, as in --autoscale 0,8.")
        sizes = int(match[1]), int(match[2])
    modules = frozenset(name.strip() for names in allow_python for name in names.split(","))
    for name in modules:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(f"--allow-python takes a module's name, as in my_model, not {name!r}.")
    log_format = log_format or ("json" if setting("json") else "text")
    log_to_stderr(log_format=log_format)
    supervisor = Supervisor(
        Broker(setting("broker"), open_store(setting("store"))),
        WorkerSettings(device=device, allowed_python=modules, log_format=log_format),
        sizes,
    )
    with serving_metrics(metrics, supervisor) if metrics else nullcontext():
        supervisor.run()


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
