"""Options that several commands share. The job options are generated from the job spec."""

import typing
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec

from shardscore.jobs.spec import JobSpec, flag
from shardscore.settings import DEFAULT_BROKER, DEFAULT_STORE

Command = TypeVar("Command", bound=Callable[..., Any])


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
workers_option = click.option(
    "--workers", type=int, metavar="N", help="Go through a private Redis and N Celery workers."
)


def _choices(kind: Any) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    nested = () if typing.get_origin(kind) is tuple else typing.get_args(kind)
    return [choice for part in nested for choice in _choices(part)]


def _job_option(field: msgspec.structs.FieldInfo) -> Any:
    about, default = field.type.__metadata__[-1], field.default
    if isinstance(default, bool):
        return click.option(flag(field.name), is_flag=True, default=None, help=about.description)
    several = isinstance(default, tuple)
    shown = ",".join(map(str, default)) if several else default
    kind = click.Choice(choices) if (choices := _choices(field.type)) else None
    return click.option(
        flag(field.name),
        type=click.Path(readable=False) if about.title in ("DATA", "FILE") else kind,
        metavar=about.title,
        multiple=several,
        callback=(lambda _, __, values: ",".join(values) or None) if several else None,
        help=about.description + ("" if shown in (None, "") else f" [default: {shown}]"),
    )


job_options = stacked(
    *map(_job_option, msgspec.structs.fields(JobSpec)),
    click.option(
        "--job-file",
        type=click.Path(),
        metavar="TOML",
        help="Job options; the command line overrides them.",
    ),
)
