"""From the options that a user gave to a job's spec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shardscore.errors import InputError, JobFailedError
from shardscore.jobs.job import JOB_ID, Job
from shardscore.jobs.kinds import KINDS, kind_of
from shardscore.jobs.kinds.base import Kind
from shardscore.jobs.kinds.own import INPUT_OPTIONS
from shardscore.jobs.measures.table import check_requirements
from shardscore.jobs.options import clean_options, is_model_file, with_absolute_paths
from shardscore.jobs.spec import JobSpec, Options, check_spec, flag
from shardscore.storage.store import Store

_DEFAULTS = JobSpec()
_TRAINING_OPTIONS = (
    "train_labels",
    "train_rows",
    "train_per_class",
    "validation_rows",
    "folds",
    "group",
    "tune",
)
_ENCODER_OPTIONS = ("encoder", *INPUT_OPTIONS)


def resolve(
    store: Store, given: Mapping[str, Any], *, drop_unused: bool = False
) -> tuple[JobSpec, Job | None]:
    """The spec that options make, and the earlier job whose model they borrow, if any."""
    options = with_absolute_paths(clean_options(given), Path())
    earlier = None
    if baseline := options.get("baseline"):
        options["baseline"] = _succeeded(store, baseline, "baseline").id
    origin = options.get("model_from")
    if origin and not is_model_file(origin):
        earlier = _succeeded(store, origin, "model_from")
        options = _with_borrowed_model(options, earlier)
    kind = _choose_kind(options, borrowed=earlier is not None)
    options["model"] = kind.name
    if origin and not earlier:
        _refuse_changes(options, {"scale": "none"}, kind.fixed_options() if kind.trains else ())
    if "scale" in kind.options:
        options.setdefault("scale", "none" if origin else kind.default_scaling)
    spec = msgspec.convert(options, JobSpec)
    for name, purpose in _unused_options(spec, kind).items():
        if getattr(spec, name) == getattr(_DEFAULTS, name) or options.get(name) == "none":
            continue
        if not drop_unused and name in given and given[name] is not None:
            raise InputError(f"{flag(name)} is for {purpose}. Use that, or drop {flag(name)}.")
        spec = msgspec.structs.replace(spec, **{name: getattr(_DEFAULTS, name)})
    if (spec.train is None) == (origin is None) and (kind.trains or spec.train):
        raise InputError("Give either training data with --train, or a model with --model-from.")
    if spec.name and is_reserved_name(spec.name):
        raise InputError(f"--name {spec.name} would be taken for another job. Choose another.")
    if spec.test is None and kind.needs_test_set(spec):
        raise InputError("Give the rows to score with --test, or predict --train with --folds 5.")
    check_spec(spec)
    check_requirements(spec, [])
    return spec, earlier


def is_reserved_name(name: str) -> bool:
    """Whether a job of this name could not be told from another wherever an id is taken."""
    return name in ("latest", "pinned") or bool(JOB_ID.fullmatch(name))


def _choose_kind(options: Options, *, borrowed: bool) -> Kind:
    named = options.get("model")
    for kind in () if borrowed else KINDS.values():
        if kind.claims(options):
            if named not in (None, kind.name):
                raise InputError(f"--model {named} does not go with the other options. Drop it.")
            return kind
    choices = [name for name, kind in KINDS.items() if kind.trains or borrowed]
    if options.get("model_from") and not borrowed:
        raise InputError(f"--model-from {options['model_from']} is not a job or a model's file.")
    if named not in (None, *choices):
        raise InputError(f"--model cannot be {named!r}. Choose from {', '.join(choices)}.")
    return KINDS[named or _DEFAULTS.model]


def _unused_options(spec: JobSpec, kind: Kind) -> dict[str, str]:
    """The options that would do nothing in this job, each with what it is for."""
    unused = {
        name: f"--model {other.name}" if other.trains else other.purpose
        for other in reversed(KINDS.values())
        for name in other.options
        if name not in kind.options
    }
    unused |= kind.unused_options(spec)
    if spec.model_from or not kind.trains:
        unused |= dict.fromkeys(set(_TRAINING_OPTIONS) - set(kind.options), "training with --train")
    for name in unused.keys() & INPUT_OPTIONS:
        unused[name] = "an --encoder, or a model of your own"
        if spec.encoder:
            del unused[name]
    if not spec.holds_out_rows:
        unused["group"] = "--folds, --tune or --validation-rows"
    return unused


def _with_borrowed_model(options: Options, earlier: Job) -> Options:
    kind = kind_of(earlier.spec)
    if earlier.spec.prediction or earlier.spec.scores:
        raise InputError(f"Job {earlier.id} judged given predictions, so it has no model to use.")
    names = {"model", "image_size", *kind.options, *_ENCODER_OPTIONS} - {"neighbours", "engine"}
    inherited = {name: getattr(earlier.spec, name) for name in names}
    _refuse_changes(options, inherited, ("model", *_ENCODER_OPTIONS, *kind.fixed_options()))
    return inherited | options | {"model_from": earlier.id}


def _refuse_changes(options: Options, settled: Options, fixed: tuple[str, ...]) -> None:
    for name in fixed:
        if name in options and options[name] != settled.get(name, getattr(_DEFAULTS, name)):
            raise InputError(f"{flag(name)} cannot change the model of --model-from. Drop it.")


def _succeeded(store: Store, name: str, option: str) -> Job:
    job = Job.find(store, name, option)
    try:
        job.require_success()
    except JobFailedError as error:
        raise InputError(f"{flag(option)} needs a job that has succeeded. {error}") from None
    return job
