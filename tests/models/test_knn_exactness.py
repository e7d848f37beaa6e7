"""Every screen, kernel and engine is held to the oracle, bit for bit."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.kernel_forms import KERNEL_FORMS
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.knn.screens import microkernel
from shardscore.workers.models.knn.search import NeighbourSearch
from tests import harness, oracle

METRICS = ("l2", "l1", "cosine")
SHAPES = (
    "normal",
    "grid",
    "copies",
    "smooth",
    "outliers",
    "huge feature",
    "far",
    "sorted",
    "tight",
)
EXAMPLES = int(os.environ.get("KNN_EXAMPLES", 40))


def make_rows(shape, rows, queries, features, seed):
    random = np.random.default_rng(seed)
    values = random.standard_normal((rows + queries, features))
    if shape == "grid":
        values = np.rint(values)
    elif shape == "copies":
        values = values[random.integers(min(rows, 12), size=len(values))]
    elif shape == "smooth":
        values = values.cumsum(axis=1).cumsum(axis=1) / features
    elif shape == "outliers":
        values[random.integers(len(values), size=5)] *= 1e3
    elif shape == "huge feature":
        values[:, 0] *= 1e3
    elif shape == "far":
        values[rows:] += 50
    elif shape == "sorted":
        values[:rows] = values[np.argsort(-np.abs(values[:rows]).sum(axis=1))]
    elif shape == "tight":
        values = values * 1e-4 + values[random.integers(3, size=len(values))]
    values[-1] = values[rows // 2]
    return values


def check(values, rows, k, metric, scale="none", engine="numba", **resources):
    train, test = values[:rows], values[rows:]
    options = {"k": k, "metric": metric, "scale": scale, "engine": engine}
    model = NeighbourSearch(train, resources=Resources(**resources), **options)
    found, distances, _ = model.find(test)
    expected, expected_distances = oracle.neighbours(train, test, k, metric, scale)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(distances, expected_distances)


def check_drawn(data, dtype, engine, row_counts, widths):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    rows, metric, scale = pick(*row_counts), pick(*METRICS), pick("none", "range", "standard")
    values = make_rows(pick(*SHAPES), rows, 37, pick(*widths), data.draw(st.integers(0, 99)))
    if dtype == "float64":
        values = (values + pick(0, 1e4, 1e12)) * pick(1, 1e-30, 1e30, 1e-160, 1e130)
    elif dtype == "float32":
        values = (values + pick(0, 1e4)) * pick(1, 1e-30, 1e30)
    else:
        limits = (np.finfo if dtype == "float16" else np.iinfo)(dtype)
        values = values * pick(1, 40, limits.max / 3) + pick(0, limits.max // 2)
        values = values.clip(limits.min, limits.max)
    values = values.astype(dtype)
    assume(all(np.isfinite(x).all() for x in oracle.points(values[:rows], values, metric, scale)))
    k, memory = min(rows, pick(1, 2, 5, 40)), pick(2**32, 2**32, 2**16)
    check(values, rows, k, metric, scale, engine, threads=pick(1, 3), memory_bytes=memory)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "uint8", "int8", "int16", "int32", "float16"]
)
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_numba_engine_matches_the_oracle(dtype, data):
    check_drawn(data, dtype, "numba", (3500, 700, 65, 1, 9000), (40, 1, 2, 3, 9, 17, 70, 150, 300))


@pytest.mark.parametrize("shape", ["normal", "smooth", "grid", "tight"])
@pytest.mark.parametrize("metric", METRICS)
def test_this_processors_kernels_match_the_oracle(shape, metric):
    assert os.environ.get("KERNEL_FORM", microkernel.FORM) == microkernel.FORM
    for features in (3, 100, 260):
        values = make_rows(shape, 5000, 50, features, 0) + 0.5
        check(values.astype(np.float32), 5000, 7, metric, threads=2)


@pytest.mark.parametrize("form", KERNEL_FORMS)
def test_other_processors_kernels_match_the_oracle(form):
    if form != "portable" and (platform.machine() != "x86_64" or microkernel.FORM == "portable"):
        pytest.skip("this processor has no AVX2")
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"{__file__}::test_this_processors_kernels_match_the_oracle",
    ]
    variables = os.environ | KERNEL_FORMS[form] | {"KERNEL_FORM": form}
    ran = subprocess.run(words, env=variables, cwd=harness.ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


def test_very_wide_rows_and_a_large_k():
    check(make_rows("normal", 400, 5, 20_000, 0).astype(np.float32), 400, 3, "l2")
    check(make_rows("grid", 4000, 20, 80, 0).astype(np.float32), 4000, 3000, "l1")


@pytest.fixture(params=["float32", "tf32"])
def precision(request, monkeypatch):
    """Tensor cores, imitated by cutting each factor to 10 bits."""
    from shardscore.workers.compute.tensorflow_runtime import tf
    from shardscore.workers.models.knn.screens import accelerated

    def cut(values):
        return tf.bitcast(tf.bitcast(values, tf.int32) & -(2**13), tf.float32)

    if request.param == "tf32":
        monkeypatch.setattr(accelerated, "multiply", lambda a, b: tf.matmul(cut(a), cut(b)))
        monkeypatch.setattr(accelerated, "input_rounding", lambda _: accelerated.TF32_ROUNDING)
    accelerated.program.cache_clear()
    yield accelerated
    accelerated.program.cache_clear()


def test_tensorflow_engine_matches_the_oracle(precision):
    @settings(max_examples=EXAMPLES)
    @given(st.data(), st.sampled_from(["float32", "float64", "uint8"]))
    def examples(data, dtype):
        check_drawn(data, dtype, "tensorflow", (700, 3), (24, 1))

    examples()


def test_tensorflow_engine_widens_its_search_until_the_answer_is_proven(precision, monkeypatch):
    widths, program = [], precision.program
    monkeypatch.setattr(precision, "program", lambda *a: widths.append(a[1]) or program(*a))
    random = np.random.default_rng(0)
    centres = random.normal(1e4, 1, (40, 24))
    values = centres[np.arange(2050) % 40] + random.normal(0, 1e-5, (2050, 24))
    check(values, 2000, 5, "l2", engine="tensorflow")
    assert widths[-1] > widths[0]
    check(np.array([[2050], [2049], [2049]], np.float32), 2, 1, "l2", engine="tensorflow")
    monkeypatch.setattr(precision, "program", program)


def test_tensorflow_engine_takes_smaller_tiles_when_memory_runs_out(monkeypatch):
    from shardscore.workers.compute.tensorflow_runtime import tf
    from shardscore.workers.models.knn.screens import accelerated

    tiles, program = [], accelerated.program

    def screen_with_little_memory(*key):
        def screen(queries, lean, rows, *rest):
            tiles.append(rows.shape[1])
            if rows.shape[1] > 1024:
                raise tf.errors.ResourceExhaustedError(None, None, "out of memory")
            return program(*key)(queries, lean, rows, *rest)

        return screen

    monkeypatch.setattr(accelerated, "program", screen_with_little_memory)
    check(make_rows("normal", 5000, 20, 24, 0), 5000, 5, "l2", engine="tensorflow")
    assert tiles[0] > 1024 >= tiles[-1]
