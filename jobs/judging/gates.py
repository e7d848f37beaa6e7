"""Quality gates. They count rejected rows as wrong, and fail when there is nothing to judge."""

import dataclasses

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.job import Job
from shardscore.jobs.judging.compare import compare
from shardscore.jobs.judging.drift import measure_drift
from shardscore.jobs.measures.table import MEASURES, Requirement, Tally, parse_requirement
from shardscore.jobs.reports.schema import Check, Drift, Gate, Report
from shardscore.jobs.results import Results, split_rejected
from shardscore.text import DRIFT_TITLES, counted, printable

_SIGNIFICANCE = 0.05
_TRAINING_ROWS = (
    "Training accuracy passes no gate. Score rows that the model has not seen, or use --folds."
)


def judge(report: Report, results: Results, tally: Tally) -> tuple[Gate | None, Drift | None]:
    """The gates' verdict and the drift from the baseline, each None if it was not asked for."""
    spec = results.job.spec
    checks = []
    drift = None
    if report["rows"]["rejected"] and (
        spec.min_accuracy is not None or spec.require or spec.baseline
    ):
        tally = dataclasses.replace(tally, rejected=_rejected_by_class(results))
    if spec.min_accuracy is not None:
        minimum = Requirement(MEASURES["accuracy"], None, spec.min_accuracy)
        checks.append(_required("min_accuracy", minimum, report, tally))
    for text in spec.require:
        checks.append(_required("require", parse_requirement(text), report, tally))
        checks[-1]["requirement"] = text
    if spec.baseline is not None:
        try:
            baseline = Results(Job.find(results.job.store, spec.baseline))
            if spec.max_drift is None or (report["labelled"] and _has_labels(baseline)):
                checks.append(_no_drop(report, baseline, results))
            if spec.max_drift is not None:
                drift = measure_drift(baseline, results, spec.max_drift)
                checks.append(_no_drift(drift))
        except (InputError, DamagedFileError) as error:
            checks.append(_failed("baseline", f"Cannot compare with the baseline. {error}"))
            checks[-1]["baseline"] = spec.baseline
    if not checks:
        return None, None
    if report["doubt"]:
        checks.append(_failed("doubt", "The classes of the scores are in doubt."))
    passed = all(check["passed"] for check in checks)
    return {
        "passed": passed,
        "accuracy": MEASURES["accuracy"].value(tally),
        "checks": checks,
    }, drift


def _rejected_by_class(results: Results) -> Array:
    rows = np.zeros(len(results.classes) + 1, np.int64)
    for result in results:
        rejected = result._replace(table=split_rejected(result.table)[1])
        np.add.at(rows, results.true_classes(rejected), 1)
    return rows


def _failed(name: str, message: str) -> Check:
    return {"name": name, "passed": False, "message": message}


def _has_labels(results: Results) -> bool:
    return results.job.require_success().accuracy is not None


def _required(name: str, requirement: Requirement, report: Report, tally: Tally) -> Check:
    measure, label, bound = requirement
    title = measure.title if label is None else f"{measure.title} of {printable(label)}"
    if not report["labelled"]:
        return _failed(name, "There are no labelled rows to judge.")
    if report.get("test_is_training"):
        return _failed(name, _TRAINING_ROWS)
    if (value := requirement.value(tally, report["classes"])) is None:
        return _failed(name, f"{title} is undefined for these rows, so it cannot be judged.")
    if measure.lower_is_better:
        passed = value <= bound
        miss = "is over"
        limit = "maximum"
    else:
        passed = value >= bound
        miss = "is under"
        limit = "minimum"
    form = ".4f" if measure.needs_scores else ".2%"
    rejected = report["rows"]["rejected"]
    aside = f", with {counted(rejected, 'rejected row')} as wrong," if rejected else ""
    verb = "meets" if passed else miss
    message = f"{title} {value:{form}}{aside} {verb} the {limit} of {bound:{form}}."
    return {"name": name, "passed": passed, "message": message, "value": value}


def _no_drop(report: Report, baseline: Results, results: Results) -> Check:
    if report.get("test_is_training"):
        return _failed("baseline", _TRAINING_ROWS)
    max_drop = results.job.spec.max_drop
    comparison = compare(baseline, results)
    # If only some rows pair, a drop can hide in the others: test both ways, at half the level each.
    tests = [comparison, *filter(None, [comparison.get("all_rows")])]
    drops = [
        test
        for test in tests
        if test["p_value_drop"] < _SIGNIFICANCE / len(tests) and -test["difference"] > max_drop
    ]
    test = drops[0] if drops else comparison
    verdict = "a significant drop" if drops else "no significant drop"
    if max_drop:
        verdict += f" of over {100 * max_drop:g} points"
    message = (
        f"{100 * test['difference']:+.2f} points against job {baseline.job.id}: {verdict} "
        f"({test['test']}, one-sided p = {test['p_value_drop']:.2g})."
    )
    return {
        "name": "baseline",
        "baseline": baseline.job.id,
        "passed": not drops,
        "message": message,
        "test": test["test"],
        "difference": test["difference"],
        "interval": test["interval"],
        "p_value_drop": test["p_value_drop"],
    }


def _no_drift(drift: Drift) -> Check:
    baseline = drift["baseline"]
    limit = drift["limit"]
    measures = drift["measures"]
    if not measures:
        return _failed("drift", f"Job {baseline} has no predictions to compare with this job's.")
    moved = [
        f"{DRIFT_TITLES[name]} by {shift['distance']:.2f}"
        for name, shift in measures.items()
        if shift["tripped"]
    ]
    message = f"No significant drift of over {limit:g} from job {baseline}."
    if moved:
        message = f"Drift of over {limit:g} from job {baseline}: {', '.join(moved)}."
    return {"name": "drift", "baseline": baseline, "passed": not moved, "message": message}
