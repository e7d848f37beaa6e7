import importlib
import shutil
import sys

import numba
import numpy as np
import pytest

import shardscore
from shardscore.models.compute import jit

SOURCES = {
    "toy_kernel": (
        "from shardscore import toy_step\n"
        "from shardscore.models.compute.jit import kernel\n"
        "@kernel\n"
        "def shifted(values):\n"
        "    return values[0] + toy_step.STEP\n"
    ),
    "toy_step": "from shardscore.toy_constants import (\n    ONE as STEP,\n)\n",
    "toy_constants": "ONE = 1\n",
    "toy_other": "UNRELATED = 1\n",
}
FLOATS, INTEGERS = np.array([2.5], np.float32), np.array([2], np.int32)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Import the toy kernel from a checkout as a new process would, sharing only the disk."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # Numba reads it again as it compiles.
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    installed = list(shardscore.__path__)

    def forget():
        for name in SOURCES:
            sys.modules.pop(f"shardscore.{name}", None)
            vars(shardscore).pop(name, None)
        jit._digest_of_sources.cache_clear()
        jit._read_source.cache_clear()
        importlib.invalidate_caches()

    def start(checkout="first", **edits):
        forget()
        (tmp_path / checkout).mkdir(exist_ok=True)
        for name, source in (SOURCES | edits).items():
            (tmp_path / checkout / f"{name}.py").write_text(source)
        monkeypatch.setattr(shardscore, "__path__", [*installed, str(tmp_path / checkout)])
        return importlib.import_module("shardscore.toy_kernel").shifted

    yield start
    forget()


def answer_and_compiles(kernel, values=FLOATS):
    return kernel(values), sum(kernel.stats.cache_misses.values())


def test_a_kernel_is_compiled_again_only_when_a_source_that_it_imports_changes(start):
    assert answer_and_compiles(start()) == (3.5, 1)
    assert answer_and_compiles(start("elsewhere", toy_other="UNRELATED = 2\n")) == (3.5, 0)
    assert answer_and_compiles(start(toy_constants="ONE = 2\n")) == (4.5, 1)


def test_a_source_replaced_after_import_does_not_name_the_old_code(start, tmp_path):
    old = start()
    (tmp_path / "first" / "toy_constants.py").write_text("ONE = 2\n")
    assert old(FLOATS) == 3.5
    assert start(toy_constants="ONE = 2\n")(FLOATS) == 4.5


def test_code_for_another_signature_is_a_miss(start, tmp_path):
    start()(FLOATS)
    (for_floats,) = tmp_path.glob("kernels/*")
    start()(INTEGERS)
    (for_integers,) = set(tmp_path.glob("kernels/*")) - {for_floats}
    shutil.copy(for_integers, for_floats)
    assert answer_and_compiles(start()) == (3.5, 1)
    assert answer_and_compiles(start(), INTEGERS) == (3, 0)


def test_another_numba_does_not_use_the_cached_code(start, monkeypatch):
    start()(FLOATS)
    monkeypatch.setattr(numba, "__version__", "99.0")
    assert answer_and_compiles(start()) == (3.5, 1)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:900] + b"????" + data[904:]],
    ids=["empty", "cut", "overwritten"],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(start, tmp_path, damage):
    start()(FLOATS)
    (file,) = tmp_path.glob("kernels/*")
    file.write_bytes(damage(file.read_bytes()))
    assert answer_and_compiles(start()) == (3.5, 1)
    assert answer_and_compiles(start()) == (3.5, 0)


def test_kernels_run_without_a_writable_cache(start, tmp_path):
    (tmp_path / "kernels").write_text("a file in the folder's place")
    assert start()(FLOATS) == 3.5


def test_closures_of_one_function_are_kept_apart(start):
    def adding(step):
        return jit.kernel(lambda value: value + step)

    assert [adding(step)(1) for step in (1, 2, 1, 2)] == [2, 3, 2, 3]
