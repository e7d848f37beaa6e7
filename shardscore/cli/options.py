"""Options that several commands share. The job options are generated from the job spec."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec

from shardscore.jobs.kinds import KINDS
from shardscore.jobs.options import UNSPLIT_OPTIONS, choices
from shardscore.jobs.spec import JobSpec, flag
from shardscore.settings import DEFAULT_BROKER, DEFAULT_STORE

Command = TypeVar("Command", bound=Callable[..., Any])
_HEADINGS = {
    "Data": "train test label id features ignore",
    "Output": "out csv json probabilities neighbours slice top_n name tag tensorboard",
    "Model": "model model_from scale class_weight",
    "KNN": "k weights metric temperature ties engine",
    "Choosing settings": "folds tune group validation_rows",
    "Gates": "min_accuracy require positive baseline max_drop max_drift",
    "Your own model": "encoder classes image_size input_scale input_mean input_std model_output "
    "model_scores prediction scores allow_python",
    "Softmax": "c solver epochs batch_size learning_rate tolerance",
    "Reading files": "train_labels test_labels join accept header decimal encoding "
    "drop_bad_training_rows max_rejected",
    "Samples": "train_rows train_per_class test_rows seed",
    "Running": "workers wait device in_place shard_rows job_file store broker",
}


def stacked(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _setting(name: str, text: str, **kind: Any) -> Any:
    def remember(context: click.Context, _: click.Parameter, value: Any) -> None:
        if value:
            context.meta[name] = value

    return click.option(f"--{name}", help=text, expose_value=False, callback=remember, **kind)


def setting(name: str) -> Any:
    """The value of --store, --broker or --json, which may stand before or after the command."""
    return click.get_current_context().meta.get(name)


def cluster() -> dict[str, Any]:
    return {"store": setting("store"), "broker": setting("broker")}


settings_options = stacked(
    _setting(
        "store",
        f"A folder or s3:// URL. [default: $SHARDSCORE_STORE, or {DEFAULT_STORE}]",
        metavar="PATH",
    ),
    _setting("broker", f"Redis. [default: $SHARDSCORE_BROKER, or {DEFAULT_BROKER}]", metavar="URL"),
    _setting("json", "Print one JSON value and nothing else.", is_flag=True),
)
output_options = stacked(
    click.option(
        "--out", type=click.Path(), metavar="DIR", help="Also put the outputs in this folder."
    ),
    click.option("--csv", is_flag=True, help="With --out: add predictions.csv."),
    click.option(
        "--tensorboard",
        is_flag=True,
        help="With --out: add TensorBoard logs of softmax's training.",
    ),
)
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu"]),
    default="auto",
    help="auto uses a GPU if there is one.",
)
allow_python_option = click.option(
    "--allow-python",
    multiple=True,
    metavar="MODULE",
    help="Let a stored job's python: model import this module. Repeatable.",
)
workers_option = click.option(
    "--workers", type=int, metavar="N", help="Go through a private Redis and N Celery workers."
)


def _completer(words: list[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda context, option, start: [word for word in words if word.startswith(start)]


def _job_option(field: msgspec.structs.FieldInfo) -> Any:
    about = field.type.__metadata__[-1]
    default = field.default
    if isinstance(default, bool):
        return click.option(flag(field.name), is_flag=True, default=None, help=about.description)
    several = isinstance(default, tuple)
    shown = ",".join(map(str, default)) if several else default
    words = [] if about.title else choices(field.type)
    if field.name == "model":
        words = [name for name, kind in KINDS.items() if kind.trains]
    kind = click.Choice(words) if words else None

    def gather(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
        return (values if field.name in UNSPLIT_OPTIONS else ",".join(values)) or None

    return click.option(
        flag(field.name),
        type=click.Path(readable=False) if about.title in ("DATA", "FILE") else kind,
        metavar=about.title,
        multiple=several,
        callback=gather if several else None,
        shell_complete=_completer(choices(field.type)) if about.title == "NAME" else None,
        help=about.description + ("" if shown in (None, "") else f" [default: {shown}]"),
    )


def some_job_options(wanted: Callable[[str], bool]) -> Callable[[Command], Command]:
    fields = (field for field in msgspec.structs.fields(JobSpec) if wanted(field.name))
    return stacked(
        *map(_job_option, fields),
        click.option(
            "--job-file",
            type=click.Path(),
            metavar="TOML",
            help="Job options; the command line overrides them.",
        ),
    )


job_options: Callable[[Any], Any] = some_job_options(lambda name: True)


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            option.opts[-1].lstrip("-").replace("-", "_"): record
            for option in self.get_params(ctx)
            if (record := option.get_help_record(ctx))
        }
        sections = {
            heading: [records.pop(name) for name in names.split() if name in records]
            for heading, names in _HEADINGS.items()
        }
        for heading, rows in (sections | {"Other": list(records.values())}).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
