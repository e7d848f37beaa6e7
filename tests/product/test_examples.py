import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT


def example(name, *arguments):
    words = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(words, check=True, capture_output=True, text=True)


def test_classic_knn(data_folder):
    assert "(174 of 200)" in example("classic_knn.py", data_folder / "mnist").stdout


def test_classic_softmax_is_accurate_and_quiet(data_folder):
    ran = example("classic_softmax.py", data_folder / "mnist")
    assert float(re.search(r"Accuracy ([\d.]+)%", ran.stdout)[1]) == pytest.approx(91.3, abs=0.5)
    assert ran.stderr == ""


def test_clouds():
    assert "(0, 0) is in class 0\n(0.1, 2.5) is in class 1" in example("clouds.py").stdout
    assert Path("clouds/report.html").read_text().count("<circle") == 202
