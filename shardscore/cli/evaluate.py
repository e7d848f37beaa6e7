"""Commands that take other tools' predictions, and give them features."""

from typing import Any

import click

from shardscore import evaluation
from shardscore.cli import options as shared
from shardscore.cli.help import GroupedCommand
from shardscore.cli.options import setting
from shardscore.cli.show import Destination, show

_EVALUATE_OPTIONS = frozenset(
    [
        *("prediction", "scores", "classes", "model_scores"),
        *("label", "test_labels", "join", "id", "slice", "header", "accept", "decimal", "encoding"),
        *("max_rejected", "shard_rows", "probabilities", "top_n", "name", "tag"),
        *("min_accuracy", "require", "positive", "baseline", "max_drop", "max_drift"),
    ]
)


@click.command(cls=GroupedCommand)
@click.argument("file", type=click.Path(readable=False))
@shared.some_job_options(_EVALUATE_OPTIONS.__contains__)
@shared.output_options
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
        data, store = options.pop("test"), setting("store")
        result = evaluation.evaluate(data, store=store, progress=progress, **options)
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
    paths = [str(path) for path in evaluation.export_features(job, out, store=setting("store"))]
    show({"files": paths}, "\n".join(f"Wrote {path}" for path in paths))


COMMANDS = (evaluate, features)
