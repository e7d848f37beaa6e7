"""Commands that start jobs, and one that exports an encoder's features."""

from pathlib import Path
from typing import Any

import click

from shardscore import api
from shardscore.cli import options as shared
from shardscore.cli.options import GroupedCommand, cluster, setting
from shardscore.cli.show import Destination, progress_bar, show
from shardscore.errors import InputError


@click.command(cls=GroupedCommand)
@shared.job_options("run")
@shared.workers_option
@shared.device_option
@shared.allow_python_option
@shared.output_options
@shared.settings_options
def run(**options: Any) -> int:
    """Score now; no service is needed.

    \b
    Examples:
      shardscore run --train labelled.csv --folds 5
      shardscore run --train train.csv --test test.csv --tune --k 1,5,15 --out results --csv
      shardscore run --train mnist:train --test mnist:test --workers 2
      shardscore run --train a.parquet --test b.parquet --model softmax --c 0.1,1,10
    """
    destination = Destination.take(options)
    with destination.working("Reading") as progress:
        result = api.run(store=setting("store"), progress=progress, **options)
    return destination.deliver(result)


@click.command(cls=GroupedCommand)
@shared.job_options("run")
@shared.option("--wait", "Wait for the job and print its result.", is_flag=True)
@shared.output_options
@shared.settings_options
def submit(wait: bool, **options: Any) -> int:
    """Hand a job to the cluster and print its id.

    \b
    Example:
      shardscore submit --train train.parquet --test 'test/*.parquet' --wait --out results
    """
    destination = Destination.take(options)
    if destination.out is not None and not wait:
        raise InputError(
            "--out needs --wait. Or fetch the outputs later with `report JOB --out DIR`."
        )
    with destination.working("Reading") as progress:
        job = api.submit(**cluster(), **options)
        if wait:
            click.echo(f"Submitted job {job.job_id}", err=True)
            result = job.wait(progress=progress)
    if wait:
        return destination.deliver(result)
    show({"job_id": job.job_id}, job.job_id)
    return 0


@click.command(cls=GroupedCommand)
@shared.job_options("neighbours")
@shared.workers_option
@shared.device_option
@shared.out_options
@shared.settings_options
def neighbours(**options: Any) -> int:
    """Find each test row's nearest training rows; no labels are needed.

    Without --test, find each training row's nearest other rows.

    \b
    Example:
      shardscore neighbours --train embeddings.parquet --metric cosine --k 10 --out similar
    """
    destination = Destination.take(options)
    with destination.working("Reading") as progress:
        result = api.neighbours(store=setting("store"), progress=progress, **options)
    return destination.deliver(result)


@click.command()
@shared.workers_option
@shared.settings_options
def demo(workers: int | None) -> None:
    """Score a bundled MNIST sample with KNN and softmax.

    MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges, from NIST data.
    """
    sample = Path(__file__).parent.parent / "mnist_sample.npz"
    reports = {}
    jobs: dict[Any, dict[str, Any]] = {"knn": {"k": [3, 1, 5, 9], "shard_rows": 500}, "softmax": {}}
    for model, options in jobs.items():
        with progress_bar("Reading") as progress:
            given = {"store": setting("store"), "workers": workers, "progress": progress} | options
            result = api.run(sample, sample, model=model, **given)
        reports[model] = result.report
        if not setting("json"):
            Destination().deliver(result)
            click.echo()
    show(reports, "Next, your own data: shardscore run --train FILE --test FILE")


@click.command(cls=GroupedCommand)
@click.argument("file", type=click.Path(readable=False))
@shared.job_options("evaluate", but="test")
@shared.out_options
@shared.settings_options
def evaluate(file: str, **options: Any) -> int:
    """Make a job of predictions that already exist.

    \b
    Examples:
      shardscore evaluate predictions.csv --prediction guess --min-accuracy 0.9
      shardscore evaluate predictions.csv --prediction guess --scores p_cat,p_dog --out results
    """
    options["test"] = file  # So that --out is checked against it.
    destination = Destination.take(options)
    with destination.working("Reading") as progress:
        data = options.pop("test")
        store = setting("store")
        result = api.evaluate(data, store=store, progress=progress, **options)
    return destination.deliver(result)


@click.command()
@click.argument("job")
@click.option("--out", type=click.Path(), metavar="DIR", required=True, help="Where to put them.")
@shared.settings_options
def features(job: str, out: str) -> None:
    """Export the features that a job's encoder made.

    \b
    Example:
      shardscore features latest --out features
    """
    paths = [str(path) for path in api.export_features(job, out, store=setting("store"))]
    show({"files": paths}, "\n".join(f"Wrote {path}" for path in paths))


COMMANDS = (demo, run, submit, neighbours, evaluate, features)
