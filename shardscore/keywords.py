"""The job options as keywords that editors complete and type checkers check.

`shardscore run --help` and docs/python.md say what each means. A test holds this to `JobSpec`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

from shardscore.jobs.spec import Metric, Scaling, Weighting

Columns = str | Sequence[str]
File = str | os.PathLike[str]
Data = Any
"""A path, an Arrow table, a DataFrame, a dict of columns, a (features, labels) pair or an array."""


class HasJobId(Protocol):
    @property
    def job_id(self) -> str: ...


class JobOptions(TypedDict, total=False):
    train_labels: Data
    test_labels: Data
    join: str | None
    label: str | int | None
    id: Columns | None
    features: Columns | None
    ignore: Columns | None
    header: bool | Literal["yes", "no"] | None
    accept: Columns | None
    image_size: str | int | tuple[int, int] | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    drop_bad_training_rows: bool | None
    max_rejected: float | None

    model: Literal["knn", "softmax"] | None
    model_from: File | HasJobId | None
    encoder: File | None
    input_scale: float | str | None
    input_mean: float | Sequence[float] | None
    input_std: float | Sequence[float] | None
    model_output: str | None
    model_scores: Literal["logits", "probabilities", "confidence"] | None
    classes: File | Sequence[str | int] | None
    prediction: str | None
    scores: Columns | None
    scale: Scaling | Sequence[Scaling] | None
    k: int | Sequence[int] | None
    weights: Weighting | Sequence[Weighting] | None
    temperature: float | None
    metric: Metric | Sequence[Metric] | None
    ties: Literal["smallest", "nearest"] | None
    engine: Literal["auto", "numba", "tensorflow"] | None
    solver: Literal["lbfgs", "sgd"] | None
    c: float | Sequence[float] | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    tolerance: float | None

    folds: int | Literal["loo"] | None
    group: str | None
    tune: bool | None
    train_per_class: int | None
    train_rows: int | None
    test_rows: int | None
    class_weight: Literal["balanced"] | None
    validation_rows: int | None
    seed: int | None
    shard_rows: int | None
    in_place: bool | None
    name: str | None
    tag: str | Sequence[str] | Mapping[str, object] | None

    probabilities: bool | None
    neighbours: bool | None
    top_n: int | Sequence[int] | None
    slice: Columns | None
    positive: str | float | None
    min_accuracy: float | None
    require: str | Sequence[str] | None
    baseline: str | HasJobId | None
    max_drop: float | None
    max_drift: float | None
