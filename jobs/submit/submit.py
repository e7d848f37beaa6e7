"""Submitting: check the options, store the model's data, write the plan, then feed the shards."""

import os
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np

from shardscore.errors import InputError, StoreError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job, new_job_id, stopping_on_error
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.measures.table import check_gates
from shardscore.jobs.plan import InputSummary, Plan, Setup
from shardscore.jobs.spec import DATA_OPTIONS, Options
from shardscore.jobs.submit.feed import Feed, OnStep, input_version
from shardscore.jobs.submit.resolve import resolve
from shardscore.jobs.submit.submission import Submission
from shardscore.models.compute import machine
from shardscore.models.compute.resources import Resources
from shardscore.storage.records import write_record
from shardscore.storage.store import Store
from shardscore.version import VERSION


class _SubmittedByRivalError(StoreError):
    """Another process is submitting the same scheduled job, or has done so."""


def submit(
    store: Store,
    given: Mapping[str, Any],
    *,
    job_id: str | None = None,
    workers: int = 1,
    on_step: OnStep = lambda job, step: None,
    allowed_python: Collection[str] = (),
) -> Job:
    """Make a job for the cluster, from options whose data may be paths or objects.

    A schedule gives the `job_id`, and may call again if an earlier call died midway.
    """
    job = Job(store, job_id or new_job_id())
    workers = max(1, workers)
    with (
        suppress(_SubmittedByRivalError),
        planned(
            job,
            given,
            runs_it=False,
            scheduled=job_id is not None,
            workers=workers,
            context=submitter_context(allowed_python),
        ) as feed,
    ):
        feed.store_shards(on_step)
        return job
    return Job(store, job.id)


@contextmanager
def planned(
    job: Job,
    given: Mapping[str, Any],
    *,
    runs_it: bool,
    scheduled: bool = False,
    workers: int = 1,
    context: StepContext,
) -> Iterator[Feed]:
    """Write a job's plan, and own the job while the caller feeds it its shards.

    Unless this process `runs_it`, the job joins the cluster's index. An error before the plan is
    written leaves no job; one after it leaves a job that has failed.
    """
    started = time.time()
    submission = _submission(job, given, context, scheduled=scheduled)
    if scheduled:
        _discard_dead_attempt(Job(job.store, job.id))
    with job.owned(runs_it=runs_it):
        try:
            plan, feed = _make_plan(submission, started, workers, scheduled=scheduled)
            if not runs_it:
                job.activate()
            if not write_record(job.store, job.manifest_path, plan):
                raise _SubmittedByRivalError
        except BaseException:
            if not scheduled:  # A scheduled job's folder may be shared with a rival submitter.
                with suppress(StoreError):
                    job.deactivate()
                    job.store.delete_folder(job.folder)
            raise
        with stopping_on_error(job):
            yield feed


def validate_submission(
    store: Store, options: Options, *, with_test: bool, allowed_python: Collection[str] = ()
) -> None:
    """Raise what `submit` would for the model's data and, if asked, for the test set's columns."""
    job = Job(store, new_job_id())
    submission = _submission(job, options, submitter_context(allowed_python), scheduled=False)
    if not with_test:
        submission.data = {**submission.data, "test": None}
    with job.owned(runs_it=False):
        try:
            prepared = kind_of(submission.spec).submit(submission)
            check_gates(Setup(submission.spec, prepared.model))
        finally:
            store.delete_folder(job.folder)


def submitter_context(allowed_python: Collection[str]) -> StepContext:
    """For a submitter, which at most tries a model on a few rows."""
    return StepContext(
        Resources(machine.threads(), machine.memory_bytes()), frozenset(allowed_python)
    )


def _submission(
    job: Job, given: Mapping[str, Any], context: StepContext, *, scheduled: bool
) -> Submission:
    """A schedule's options were checked when it was added, so any that do nothing are dropped."""
    data = {name: given.get(name) for name in DATA_OPTIONS}
    if _looks_like_features_and_labels(data):
        raise InputError(
            "The first two arguments are the training set and the test set, but these look like "
            "features and labels. Write run((X, y), (X_test, y_test)), or run((X, y), folds=5)."
        )
    described = {name: _describe(value) for name, value in data.items()}
    spec, earlier = resolve(job.store, {**given, **described}, drop_unused=scheduled)
    # A path is read by the absolute name that the plan keeps, so that it can be read again.
    data |= {name: getattr(spec, name) for name in data if _is_path(data[name])}
    return Submission(job, spec, data, context, earlier)


def _looks_like_features_and_labels(data: Mapping[str, Any]) -> bool:
    """As in scikit-learn's `fit(X, y)`: rows of several values, then one value for each of them."""
    rows = getattr(data["train"], "shape", ())
    labels = data["test"]
    shape = (len(labels),) if isinstance(labels, list) else getattr(labels, "shape", ())
    if len(rows) < 2 or data["train_labels"] is not None or tuple(shape) != tuple(rows[:1]):
        return False
    return np.isscalar(next(iter(labels), None))


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _describe(data: Any) -> str | None:
    if data is None:
        return None
    return str(os.fspath(data)) if _is_path(data) else f"memory://{type(data).__name__}"


def _make_plan(
    submission: Submission, started: float, workers: int, *, scheduled: bool
) -> tuple[Plan, Feed]:
    job = submission.job
    spec = submission.spec
    prepared = kind_of(spec).submit(submission)
    check_gates(Setup(spec, prepared.model))
    assert prepared.test
    if spec.baseline:
        if not Job(job.store, spec.baseline).model.classes.values:
            raise InputError(f"--baseline {spec.baseline} made no predictions. Name another job.")
        job.pin(f"jobs/{spec.baseline}")
    setup = Setup(spec, prepared.model)
    attempt = secrets.token_hex(3)
    feed = Feed(job, prepared.test, setup, workers)
    from_memory = any(str(path).startswith("memory://") for path in spec.scored_data)
    plan = Plan(
        version=VERSION,
        started=started,
        setup=setup,
        needs_preparing=prepared.needs_preparing,
        shards_to_encode=prepared.shards_to_encode,
        test_layout=prepared.test.layout,
        test_request=msgspec.to_builtins(submission.test_request),
        shard_rows=feed.shard_rows,
        shard_bytes=feed.shard_bytes,
        expected_rows=feed.expected_rows,
        workers=feed.workers,
        input_version=None if from_memory else input_version(prepared.test),
        attempt=attempt,
        workspace=f"attempt-{attempt}/" if scheduled else "",
    )
    return plan, feed


def _discard_dead_attempt(job: Job) -> None:
    """Write a tombstone, so that the old submitter cannot finish if it wakes."""
    if not job.is_submitted():
        return
    plan = job.plan
    abandoned = InputSummary(rows=0, shards=0, layout=plan.test_layout, finished=0, abandoned=True)
    if not job.has_ended():
        write_record(job.store, job.work_path("input.json"), abandoned)
    if job.has_ended() or job.input_summary():
        raise _SubmittedByRivalError
    shards = [job.shard_path(index) for index in job.stored_shards()]
    if job.is_current():
        job.store.delete(job.manifest_path)
    job.store.delete_folder(job.work_path("results"))
    for path in shards:
        job.store.delete(path)
