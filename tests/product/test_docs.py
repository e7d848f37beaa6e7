"""Each page's `sh` blocks run as one script, and its `python` blocks as another."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNERS = {"sh": ["bash", "-eu", "-c"], "python": [sys.executable, "-c"]}


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(p, kind, id=f"{p.stem}-{kind}")
        for p in PAGES
        for kind in RUNNERS
        if blocks(p, kind)
    ],
)
def test_the_commands_run(cluster, page, language):
    subprocess.run([sys.executable, ROOT / "examples/make_digits.py"], check=True)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert cluster.spawn([*RUNNERS[language], blocks(page, language)], PATH=path).wait(300) == 0
    assert "Traceback" not in cluster.log()
    if page.stem == "schedules":
        assert re.findall("night .*\n", cluster.log()) == [blocks(page, "text")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
