"""The job spec: one typed list of options for the command line, Python, TOML and the manifest."""

import codecs
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shardscore.errors import InputError

MOST_K = 10_000
DATA_OPTIONS = ("train", "test", "train_labels", "test_labels")
Options = dict[str, Any]
"""The options that a user gave, without the defaults."""

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0, lt=1e300)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Number = Annotated[float, Meta(gt=-1e300, lt=1e300)]
Metric = Literal["l2", "l1", "cosine"]
Weighting = Literal["uniform", "distance", "temperature"]
Scaling = Literal["none", "range", "standard"]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]


def _about(text: str, metavar: str | None = None) -> Meta:
    return Meta(description=text, title=metavar)


class JobSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    train: Annotated[
        str | None, _about("Training data: a file, folder, glob, s3:// URL or mnist:train.", "DATA")
    ] = None
    test: Annotated[str | None, _about("The rows to score, in the same forms.", "DATA")] = None
    train_labels: Annotated[
        str | None, _about("Training labels kept in a file of their own.", "FILE")
    ] = None
    test_labels: Annotated[str | None, _about("Test labels, likewise.", "FILE")] = None
    join: Annotated[
        str | None,
        _about("Match a file of labels to the rows by COLUMN, OURS=THEIRS or order.", "KEY"),
    ] = None
    label: Annotated[
        str | None, _about("The label column, by name or position. [default: label]", "COLUMN")
    ] = None
    id: Annotated[
        tuple[str, ...], _about("Columns to pass to the output, or none.", "COLUMNS")
    ] = ()
    features: Annotated[
        tuple[str, ...], _about("The feature columns. [default: all the rest]", "COLUMNS")
    ] = ()
    ignore: Annotated[tuple[str, ...], _about("Columns to leave out.", "COLUMNS")] = ()
    header: Annotated[
        Literal["yes", "no"] | None, _about("Whether a text file's first row is a header.")
    ] = None
    accept: Annotated[
        tuple[str, ...],
        _about("Go on despite a doubt, by the name or column that its message gives.", "DOUBTS"),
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

    model: Annotated[str, _about("The classifier to train.")] = "knn"
    model_from: Annotated[
        str | None,
        _about(
            "Instead of --train: a job, .npz, .keras, .onnx, SavedModel or python:MODULE:NAME.",
            "MODEL",
        ),
    ] = None
    encoder: Annotated[
        str | None, _about("A model, in those forms, whose outputs become the features.", "MODEL")
    ] = None
    input_scale: Annotated[
        Number | None, _about("Multiply what a model or encoder gets by this, such as 1/255.", "X")
    ] = None
    input_mean: Annotated[
        tuple[Number, ...], _about("Then subtract this, or one value for each channel.", "X")
    ] = ()
    input_std: Annotated[tuple[Positive, ...], _about("Then divide by this, likewise.", "X")] = ()
    model_output: Annotated[
        str | None, _about("The output to use, if a model has several.", "NAME")
    ] = None
    model_scores: Annotated[
        Literal["logits", "probabilities", "confidence"] | None,
        _about("What the scores are. confidence is for evaluate. [default: as they show]"),
    ] = None
    classes: Annotated[
        tuple[str, ...], _about("The names of a model's outputs, or a file of them.", "NAMES")
    ] = ()
    prediction: Annotated[
        str | None, _about("The column of predictions that already exist.", "COLUMN")
    ] = None
    scores: Annotated[
        tuple[str, ...], _about("The columns of their scores, one for each class.", "COLUMNS")
    ] = ()
    scale: Annotated[
        Scaling | tuple[Scaling, ...] | None,
        _about("none, range or standard. [default: none for knn, range for softmax]", "NAME"),
    ] = None
    k: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=MOST_K)], ...],
        _about("Neighbours that vote. A comma list makes a sweep.", "N"),
    ] = (5,)
    weights: Annotated[
        tuple[Weighting, ...],
        _about("uniform, distance or temperature. A comma list makes a sweep.", "NAME"),
    ] = ("uniform",)
    temperature: Annotated[Positive, _about("T for temperature weights.", "T")] = 0.07
    metric: Annotated[Metric | tuple[Metric, ...], _about("l2, l1 or cosine.", "NAME")] = "l2"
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

    folds: Annotated[
        Annotated[int, Meta(ge=2, le=100)] | Literal["loo"] | None,
        _about("2 to 100, or loo: predict each training row from the other folds.", "N|loo"),
    ] = None
    group: Annotated[
        str | None,
        _about("Hold out rows with one value of this column together, or none.", "COLUMN"),
    ] = None
    tune: Annotated[
        bool, _about("Choose among the listed k, weights, metrics and scalings, by folds.")
    ] = False
    train_per_class: Annotated[
        Count | None, _about("Train on a sample of this size from each class.", "N")
    ] = None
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
    in_place: Annotated[bool, _about("Copy nothing: workers read the test set where it is.")] = (
        False
    )
    name: Annotated[
        Annotated[str, Meta(min_length=1, max_length=200)] | None,
        _about("A name that stands for this job wherever an id does.", "TEXT"),
    ] = None
    tag: Annotated[
        tuple[Annotated[str, Meta(pattern="^[^=]+=", max_length=1000)], ...],
        _about("A tag to show and to filter by. Repeatable.", "KEY=VALUE"),
    ] = ()

    probabilities: Annotated[bool, _about("Output each class's probability.")] = False
    neighbours: Annotated[bool, _about("Output neighbour rows and distances.")] = False
    top_n: Annotated[tuple[Count, ...], _about("The n of top-n accuracy.", "N")] = (1, 2, 3, 5)
    slice: Annotated[
        tuple[str, ...], _about("Report accuracy for each value of these columns.", "COLUMNS")
    ] = ()
    positive: Annotated[
        str | None, _about("Of two classes, the one that curves and precision are for.", "CLASS")
    ] = None
    min_accuracy: Annotated[
        Fraction | None, _about("Gate: exit 3 under this accuracy, such as 0.95.", "FRACTION")
    ] = None
    require: Annotated[
        tuple[str, ...],
        _about("Gate: exit 3 unless, say, 'recall:CLASS>=0.9'. Repeatable.", "MEASURE>=X"),
    ] = ()
    baseline: Annotated[
        str | None, _about("Gate: exit 3 on a significant drop from this job.", "JOB")
    ] = None
    max_drop: Annotated[Fraction, _about("The drop that --baseline tolerates.", "FRACTION")] = 0.0
    max_drift: Annotated[
        Fraction | None, _about("Gate, needing no labels: the drift from --baseline to allow.", "X")
    ] = None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (self.metric,) if isinstance(self.metric, str) else self.metric

    @property
    def scalings(self) -> tuple[Scaling, ...]:
        return self.scale if isinstance(self.scale, tuple) else (self.scale or "none",)

    @property
    def distance(self) -> str:
        """The metric in use. Only a job that has yet to be tuned has others."""
        return self.metrics[0]

    @property
    def scaling(self) -> str:
        return self.scalings[0]

    @property
    def variants(self) -> list[tuple[int, str]]:
        """Each (k, weights), the main one first."""
        return list(dict.fromkeys((k, weights) for weights in self.weights for k in self.k))

    @property
    def tags(self) -> dict[str, str]:
        return {key: value for key, _, value in (tag.partition("=") for tag in self.tag)}

    @property
    def has_no_test_set(self) -> bool:
        """Whether the training rows are scored, each without its own fold."""
        return self.test is None

    @property
    def holds_out_rows(self) -> bool:
        """Whether some training rows are judged by a model of the others."""
        return bool(self.folds or self.tune or self.validation_rows)

    @property
    def group_column(self) -> str | None:
        return None if self.group == "none" else self.group

    @property
    def fold_count(self) -> int:
        """0 if there are no folds, or if each row or group is a fold of its own."""
        return 0 if self.folds == "loo" else self.folds or (5 if self.tune else 0)

    @property
    def scored_data(self) -> tuple[str | None, str | None]:
        """The data that is scored, and its file of labels. With no test set, it is --train."""
        return (self.test, self.test_labels) if self.test else (self.train, self.train_labels)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_spec(spec: JobSpec) -> None:
    """Refuse options that do not go together."""
    if spec.folds and spec.test and not spec.tune:
        raise InputError(
            "--folds predicts the training rows themselves. Drop --test, or add --tune to choose "
            "settings by folds and then score the test set."
        )
    if spec.test_labels and spec.has_no_test_set:
        raise InputError("--test-labels needs --test. The training set's go in --train-labels.")
    for name in ("k", "weights", "c", "top_n", "metrics", "scalings"):
        if not 0 < len(getattr(spec, name)) <= 256:
            raise InputError(f"{flag(name)} needs from 1 to 256 values.")
    if not spec.tune and len(spec.metrics) * len(spec.scalings) > 1:
        raise InputError("Several values of --metric or --scale need --tune to choose among them.")
    for name in ("max_drop", "max_drift"):
        if getattr(spec, name) != getattr(JobSpec(), name) and spec.baseline is None:
            raise InputError(f"{flag(name)} needs a job to compare with. Give --baseline.")
    if spec.join and not (spec.train_labels or spec.test_labels):
        raise InputError("--join is for a file of labels. Give --test-labels, or drop --join.")
    if spec.in_place and spec.test_rows:
        raise InputError("--test-rows takes a sample, which --in-place cannot. Drop one of them.")
    try:
        codecs.lookup(spec.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {spec.encoding} is unknown. Try utf-8 or cp1252.") from None
