"""The job spec: one typed list of options for the command line, Python, TOML and the manifest."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shardscore.errors import InputError

MOST_K = 10_000
DATA_OPTIONS = ("train", "test", "train_labels", "test_labels")
MODEL_OPTIONS = ("model", "scale", "k", "weights", "temperature", "metric", "ties")

Options = dict[str, Any]
"""The options that a user gave, without the defaults."""

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0, lt=1e300)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]


def _about(text: str, metavar: str | None = None) -> Meta:
    return Meta(description=text, title=metavar)


class JobSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    train: Annotated[
        str | None, _about("Training data: a file, folder, glob, s3:// URL or mnist:train.", "DATA")
    ] = None
    test: Annotated[str | None, _about("The rows to score, in the same forms.", "DATA")] = None
    train_labels: Annotated[
        str | None, _about("Training labels kept in an IDX or NumPy file.", "FILE")
    ] = None
    test_labels: Annotated[str | None, _about("Test labels, likewise.", "FILE")] = None
    label: Annotated[
        str | None, _about("The label column, by name or position. [default: label]", "COLUMN")
    ] = None
    id: Annotated[tuple[str, ...], _about("Columns to pass to the output.", "COLUMNS")] = ()
    features: Annotated[
        tuple[str, ...], _about("The feature columns. [default: all the rest]", "COLUMNS")
    ] = ()
    ignore: Annotated[tuple[str, ...], _about("Columns to leave out.", "COLUMNS")] = ()
    header: Annotated[
        Literal["yes", "no"] | None, _about("Whether a text file's first row is a header.")
    ] = None
    accept: Annotated[
        tuple[str, ...],
        _about("Go on despite many-classes, unseen-labels, shape, or a doubted column.", "DOUBTS"),
    ] = ()
    image_size: Annotated[
        Annotated[str, Meta(pattern=r"^[1-9]\d{0,4}x[1-9]\d{0,4}$")] | None,
        _about("Resize every picture, as in 224x224. [default: a model's own size]", "HxW"),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, _about("The decimal mark, if a file leaves it in doubt.")
    ] = None
    encoding: Annotated[str | None, _about("The encoding of text files, if unusual.", "NAME")] = (
        None
    )
    drop_bad_training_rows: Annotated[
        bool, _about("Leave out bad training rows instead of refusing them.")
    ] = False
    max_rejected: Annotated[
        Natural | Fraction,
        _about("Fail past this many rejected test rows: a count (10) or a share (0.1).", "N"),
    ] = 0.5

    model: Annotated[Literal["knn", "softmax"], _about("The classifier.")] = "knn"
    model_from: Annotated[
        str | None, _about("Use an earlier job's model, or an .npz, instead of --train.", "JOB|NPZ")
    ] = None
    scale: Annotated[
        Literal["none", "range", "standard"] | None,
        _about("Feature scaling. [default: none for knn, range for softmax]"),
    ] = None
    k: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=MOST_K)], ...],
        _about("Neighbours that vote. A comma list makes a sweep.", "N"),
    ] = (5,)
    weights: Annotated[
        tuple[Literal["uniform", "distance", "temperature"], ...],
        _about("uniform, distance or temperature. A comma list makes a sweep.", "NAME"),
    ] = ("uniform",)
    temperature: Annotated[Positive, _about("T for temperature weights.", "T")] = 0.07
    metric: Annotated[Literal["l2", "l1", "cosine"], _about("The distance.")] = "l2"
    ties: Annotated[Literal["smallest", "nearest"], _about("Who wins a tied vote.")] = "smallest"
    engine: Annotated[
        Literal["auto", "numba", "tensorflow"], _about("What screens for neighbours.")
    ] = "auto"
    solver: Annotated[Literal["lbfgs", "sgd"], _about("How softmax is trained.")] = "lbfgs"
    c: Annotated[
        tuple[Positive, ...], _about("lbfgs: inverse penalty. From a list, the best.", "C")
    ] = (1.0,)
    epochs: Annotated[Count, _about("sgd: the most passes.", "N")] = 15
    batch_size: Annotated[Count, _about("sgd: rows for each update.", "N")] = 100
    learning_rate: Annotated[Positive, _about("sgd: the step size.", "RATE")] = 0.5
    tolerance: Annotated[
        Annotated[float, Meta(ge=0, lt=1e300)],
        _about("sgd: stop once the loss moves by less.", "LOSS"),
    ] = 1e-4

    train_rows: Annotated[Count | None, _about("Train on a sample of this size.", "N")] = None
    test_rows: Annotated[Count | None, _about("Score a sample of this size.", "N")] = None
    class_weight: Annotated[
        Literal["balanced"] | None, _about("Make each class count alike, in votes and in the loss.")
    ] = None
    validation_rows: Annotated[Natural, _about("Training rows to hold out.", "N")] = 0
    seed: Annotated[Natural, _about("Seeds the samples and sgd.", "N")] = 0
    shard_rows: Annotated[
        Annotated[int, Meta(ge=1, le=10**7)] | None,
        _about("Rows for each shard. [default: from the data]", "N"),
    ] = None

    probabilities: Annotated[bool, _about("Output each class's probability.")] = False
    neighbours: Annotated[bool, _about("Output neighbour rows and distances.")] = False
    top_n: Annotated[tuple[Count, ...], _about("The n of top-n accuracy.", "N")] = (1, 2, 3, 5)
    slice: Annotated[
        tuple[str, ...], _about("Report accuracy for each value of these columns.", "COLUMNS")
    ] = ()
    min_accuracy: Annotated[
        Fraction | None, _about("Gate: exit 3 under this accuracy, such as 0.95.", "FRACTION")
    ] = None
    baseline: Annotated[
        str | None, _about("Gate: exit 3 on a significant drop from this job.", "JOB")
    ] = None
    max_drop: Annotated[Fraction, _about("The drop that --baseline tolerates.", "FRACTION")] = 0.0

    @property
    def scaling(self) -> str:
        return self.scale or ("none" if self.model == "knn" else "range")

    @property
    def variants(self) -> list[tuple[int, str]]:
        """Each (k, weights) of a KNN job, the main one first."""
        pairs = ((k, weights) for weights in self.weights for k in self.k)
        return list(dict.fromkeys(pairs)) if self.model == "knn" else []


_FIELDS = {field.name: field for field in msgspec.structs.fields(JobSpec)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(name: str, value: Any) -> Any:
    """Accept what people type: comma lists, one value for a list, paths and NumPy numbers."""
    value = value.tolist() if hasattr(value, "tolist") else getattr(value, "job_id", value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(_FIELDS[name].default, tuple):
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        items = value if isinstance(value, list | tuple | range) else [value]
        items = [item.item() if hasattr(item, "item") else item for item in items]
        return (
            [str(item) for item in items]
            if name in ("id", "features", "slice", "ignore", "accept")
            else items
        )
    if name == "max_rejected" and isinstance(value, str) and re.fullmatch(r"\d*\.\d+", value):
        return float(value)
    if name == "header" and isinstance(value, bool):
        return "yes" if value else "no"
    if name == "image_size" and isinstance(value, int | list | tuple):
        return "x".join(map(str, (value, value) if isinstance(value, int) else value))
    return str(value) if name == "label" else value


def clean_options(given: Mapping[str, Any]) -> Options:
    """Check each option's name and value. None means that an option was not given."""
    options = {}
    for key, value in given.items():
        if (name := key.replace("-", "_")) not in _FIELDS:
            close = difflib.get_close_matches(name, _FIELDS, 1)
            advice = f"Did you mean {close[0]}?" if close else "See shardscore run --help."
            raise InputError(f"There is no job option {key!r}. {advice}")
        if value is None:
            continue
        try:
            options[name] = msgspec.convert(_plain(name, value), _FIELDS[name].type, strict=False)
        except msgspec.ValidationError as error:
            rule = str(error).partition(" - at ")[0].replace("`", "")
            about = _FIELDS[name].type.__metadata__[-1].description.partition(" [")[0]
            raise InputError(f"{flag(name)} cannot be {value!r}. {rule}. {about}") from None
    return options


def make_spec(options: Options) -> JobSpec:
    spec = msgspec.convert(options, JobSpec)
    if spec.test is None:
        raise InputError("Give the rows to score with --test.")
    if (spec.train is None) == (spec.model_from is None):
        raise InputError("Give either training data with --train, or a model with --model-from.")
    for name in ("k", "weights", "c", "top_n"):
        if not 0 < len(getattr(spec, name)) <= 256:
            raise InputError(f"{flag(name)} needs from 1 to 256 values.")
    if spec.neighbours and spec.model != "knn":
        raise InputError("Only KNN has neighbours. Drop --neighbours, or use --model knn.")
    if spec.max_drop and spec.baseline is None:
        raise InputError("--max-drop needs a job to compare with. Give --baseline.")
    try:
        codecs.lookup(spec.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {spec.encoding} is unknown. Try utf-8 or cp1252.") from None
    return spec


def with_absolute_paths(options: Options, folder: Path) -> Options:
    """Resolve the options' relative paths against a folder."""

    def resolve(name: str, value: Any) -> Any:
        is_path = name in DATA_OPTIONS or (name == "model_from" and str(value).endswith(".npz"))
        if (
            not is_path
            or not isinstance(value, str)
            or re.match(r"\w+://|(fashion-)?mnist:", value)
        ):
            return value
        return os.path.abspath(folder / os.path.expanduser(value))

    options = {name.replace("-", "_"): value for name, value in options.items()}
    return {name: resolve(name, value) for name, value in options.items()}


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read {path} as TOML in UTF-8: {cause}.") from None


def merge_job_file(path: str | os.PathLike[str] | None, given: Options) -> Options:
    """Options over those of a TOML file, whose relative paths start from its own folder."""
    stored = with_absolute_paths(read_toml(path), Path(path).parent) if path else {}
    return stored | {name: value for name, value in given.items() if value is not None}
