"""Fitting softmax weights. Scaling is folded into the result, which applies to raw features."""

import math
import time
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.workers.compute.resources import Resources
from shardscore.workers.compute.tensorflow_runtime import on_device
from shardscore.workers.models.feature_scaling import fit_scaling
from shardscore.workers.models.sampling import sample, stratified
from shardscore.workers.models.softmax.lbfgs import Solver
from shardscore.workers.models.softmax.objective import Examples, rescaled
from shardscore.workers.models.softmax.recipe import Recipe
from shardscore.workers.models.softmax.sgd import descend

Labelled = tuple[Array, Array]
Fit = tuple[Array, Array, dict[str, Any]]
"""Weights (features, classes), bias, and an account of the training."""

_SAMPLE_VALUES = 2**23


def train(
    training: Labelled,
    validation: Labelled | None,
    classes: int,
    recipe: Recipe,
    resources: Resources,
) -> Fit:
    started = time.perf_counter()
    # BLAS threads that spin between calls would take the cores from TensorFlow's.
    with on_device(resources), resources.serial_blas(), np.errstate(all="ignore"):
        fit = _by_sgd if recipe.solver == "sgd" else _by_lbfgs
        weights, bias, account = fit(training, validation, classes, recipe, resources)
    if not all(np.isfinite(part).all() for part in (weights, bias, account["objective"])):
        raise InputError("Training diverged. Use --scale range, or a lower --learning-rate.")
    account |= {"solver": recipe.solver, "device": resources.device}
    return weights, bias, account | {"seconds": time.perf_counter() - started}


def _folded(weights: Array, bias: Array, shift: Array, scale: Array) -> tuple[Array, Array]:
    raw = weights / scale[:, None]
    return raw, bias - shift @ raw


def _qualities(sets: dict[str, Examples], weights: Array, bias: Array) -> dict[str, float]:
    return {
        prefix + name: value
        for prefix, examples in sets.items()
        for name, value in zip(("loss", "accuracy"), examples.quality(weights, bias), strict=True)
    }


def _sets(training: Labelled, validation: Labelled | None, *rest: Any) -> dict[str, Examples]:
    named = {"": training, "validation_": validation}
    return {prefix: Examples(*rows, *rest) for prefix, rows in named.items() if rows}


def _by_sgd(
    training: Labelled,
    validation: Labelled | None,
    classes: int,
    recipe: Recipe,
    resources: Resources,
) -> Fit:
    scaling = fit_scaling(training[0], recipe.scaling)
    sets = _sets(training, validation, classes, scaling, resources)
    states = descend(
        rescaled(training[0], *scaling, resources),
        training[1],
        classes,
        batch_size=recipe.batch_size,
        rate=recipe.learning_rate,
        seed=recipe.seed,
    )
    epochs: list[dict[str, float]] = []
    for number in range(1, recipe.epochs + 1):
        weights, bias = next(states)
        epochs.append({"epoch": number, **_qualities(sets, weights, bias)})
        moved = abs(epochs[-1]["loss"] - epochs[-2]["loss"]) if number > 1 else math.inf
        if not moved >= recipe.tolerance:
            break
    last = {name: value for name, value in epochs[-1].items() if name != "epoch"}
    return *_folded(weights, bias, *scaling), {"objective": last["loss"], **last, "epochs": epochs}


def _by_lbfgs(
    training: Labelled,
    validation: Labelled | None,
    classes: int,
    recipe: Recipe,
    resources: Resources,
) -> Fit:
    features, labels = training
    count, width = features.shape
    # The solver works on centred features of even spread, whatever scaling defines the penalty.
    mean, spread = fit_scaling(features, "standard", constant=0.0)
    unit = fit_scaling(features, recipe.scaling)[1]
    scaling = mean, np.hypot(spread, unit * math.sqrt(10 / count))
    penalty_weights = np.square(unit / scaling[1])
    chosen = sample(count, int(np.clip(_SAMPLE_VALUES // max(width, classes), 64, 8192)), 0)
    some = rescaled(features[chosen], *scaling, resources)
    point, c, trials = np.zeros((width + 1, classes)), recipe.c[0], []
    if len(set(recipe.c)) > 1:
        held_out = stratified(labels, max(1, count // 10), recipe.seed)
        if not held_out.any():
            raise InputError(
                "There are too few training rows to choose among --c values. Give one."
            )
        rest, tenth = (
            Examples(features, labels, classes, scaling, resources, np.flatnonzero(mask))
            for mask in (~held_out, held_out)
        )
        solver, fits = Solver(rest, some, penalty_weights), {}
        for option in sorted(set(recipe.c)):
            point = fits[option] = solver.solve(option, point)[0]
            trials.append(
                {"c": option, **_qualities({"validation_": tenth}, point[:-1], point[-1])}
            )
        c = max(
            trials, key=lambda trial: (trial["validation_accuracy"], -trial["validation_loss"])
        )["c"]
        point = fits[c]
        del rest, tenth, solver
    sets = _sets(training, validation, classes, scaling, resources)
    point, history, converged = Solver(sets[""], some, penalty_weights).solve(c, point)
    account = {"objective": history[-1], "c": c, "converged": converged, "c_trials": trials}
    account |= _qualities(sets, point[:-1], point[-1]) | {"iterations": history}
    return *_folded(point[:-1], point[-1], *scaling), account
