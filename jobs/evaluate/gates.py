"""Quality gates. They count rejected rows as wrong, and fail when there is nothing to judge."""

from typing import Any

from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.evaluate.compare import compare
from shardscore.jobs.job import Job
from shardscore.jobs.results.facts import Results

_SIGNIFICANCE = 0.05


def judge(results: Results, correct: int, labelled: int, rejected: int) -> dict[str, Any] | None:
    """The verdict of the job's gates, or None if it has none."""
    spec = results.job.spec
    accuracy = correct / (labelled + rejected) if labelled else None
    checks = []
    if spec.min_accuracy is not None:
        checks.append(_minimum(accuracy, spec.min_accuracy, rejected))
    if spec.baseline is not None:
        checks.append(_baseline(results, spec.baseline, spec.max_drop))
    if not checks:
        return None
    return {
        "passed": all(check["passed"] for check in checks),
        "accuracy": accuracy,
        "checks": checks,
    }


def _minimum(accuracy: float | None, least: float, rejected: int) -> dict[str, Any]:
    passed = accuracy is not None and accuracy >= least
    message = "There are no labelled rows to judge."
    if accuracy is not None:
        counted = f", with {rejected:,} rejected rows as wrong," if rejected else ""
        verb = "meets" if passed else "is under"
        message = f"Accuracy {accuracy:.2%}{counted} {verb} the minimum of {least:.2%}."
    return {"name": "min_accuracy", "passed": passed, "message": message}


def _baseline(results: Results, baseline: str, max_drop: float) -> dict[str, Any]:
    check = {"name": "baseline", "baseline": baseline}
    try:
        comparison = compare(Results(Job.find(results.job.store, baseline)), results)
    except (InputError, DamagedFileError) as error:
        return check | {"passed": False, "message": f"Cannot compare with the baseline. {error}"}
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
        f"{100 * test['difference']:+.2f} points against job {baseline}: {verdict} "
        f"({test['test']}, one-sided p = {test['p_value_drop']:.2g})."
    )
    figures = {name: test[name] for name in ("test", "difference", "interval", "p_value_drop")}
    return check | {"passed": not drops, "message": message, **figures}
