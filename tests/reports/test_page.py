import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

import shardscore
from tests import harness

MARKUP = '<b id="injected">x</b>'
SAMPLE = Path(shardscore.__file__).with_name("mnist_sample.npz")
PROBE = """<body><script>
const frames = () => [...document.querySelectorAll("iframe")];
onload = () => document.body.textContent = JSON.stringify(frames().map(frame => {
  const page = frame.contentDocument;
  return {
    overflow: page.documentElement.scrollWidth - frame.clientWidth,
    verdict: page.querySelector("main h1").innerText,
    pictures: [...page.images].map(image => image.naturalWidth),
    charts: page.querySelectorAll("svg").length,
    injected: page.querySelectorAll("#injected").length,
  };
}));
</script>"""


def test_reports_fit_a_laptop_and_a_phone_in_chromium(tmp_path):
    harness.require(shutil.which("chromium"), "chromium is not installed")
    table = {
        MARKUP: [MARKUP] * 3,
        "x": [0, 4, 9],
        "y": [1, 0, 1],
        "label": [MARKUP, "b" * 300, "c"],
    }
    shardscore.run(SAMPLE, SAMPLE, k=[1, 3], out="digits")
    shardscore.run(table, table, k=2, id=[MARKUP], slice=[MARKUP], out="markup")
    pages = [(name, width) for name in ("digits", "markup") for width in (1280, 360)]
    frames = (
        f'<iframe src="{name}/report.html" width="{width}"></iframe>' for name, width in pages
    )
    Path("probe.html").write_text(PROBE + "".join(frames))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags = [f"--{flag}" for flag in flags.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    url = (tmp_path / "probe.html").as_uri()
    shown = subprocess.run(["chromium", *flags, url], capture_output=True, text=True, timeout=120)
    seen = json.loads(re.search(r"<body>(.*)</body>", shown.stdout, re.DOTALL)[1])
    for (name, _), page in zip(pages, seen, strict=True):
        assert (page["overflow"] <= 0, page["injected"]) == (True, 0)
        assert page["verdict"].startswith("Accuracy ")
        assert page["charts"] == 3
        assert set(page["pictures"]) == ({28} if name == "digits" else set())


def test_the_page_is_drawn_only_on_request_and_stays_small_with_many_classes():
    result = shardscore.run(**harness.blobs(5000, 20_000, classes=1000))
    assert not Path(result.folder, "report.html").exists()
    page = result.html()
    assert Path(result.folder, "report.html").read_text() == page
    assert len(page) < 1_000_000
    assert not re.search(r"<script|https?://", page)
    assert result.report["inputs"]["test"]["hash"] in page


def test_labels_stay_text_in_a_terminal_and_a_notebook():
    result = shardscore.run(
        (np.eye(2), ["a", "b"]), (np.eye(2), ["\x1b[2J", MARKUP]), k=1, accept="unseen-labels"
    )
    assert "\x1b" not in repr(result)
    assert MARKUP not in result._repr_html_()
    assert "<table>" in result._repr_html_()
