import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

import shardscore
from shardscore.jobs.reports.page import history_page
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
    shardscore.run(SAMPLE, SAMPLE, k=[1, 3], shard_rows=500, out="digits")
    test, named = table | {"x": [8, 3, 1]}, {"name": MARKUP, "tag": {MARKUP: MARKUP}}
    shardscore.run(table, test, k=2, id=[MARKUP], slice=[MARKUP], out="markup", **named)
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
        assert page["charts"] == (3 if name == "digits" else 2)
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


def test_the_page_names_its_data_its_neighbours_and_the_command_that_repeats_it():
    Path("spring.csv").write_text("id,x,label\nfirst,0,a\nlast,9,b\n")
    Path("autumn.csv").write_text("id,x,label\nodd,1,b\n")
    options = {"k": 1, "name": "trial", "tag": ["a=1", "b=2,3"]}
    page = shardscore.run("spring.csv", "autumn.csv", **options).html()
    assert '<p class="heading">trial · autumn.csv against spring.csv</p>' in page
    assert "a: training row 0 (first) at 1" in page
    assert "--tag a=1 --tag b=2,3" in page
    assert "Shards over time" not in page


def test_a_large_confusion_matrix_names_its_classes_on_both_axes():
    data = harness.blobs(classes=40)
    named = {role: (rows, [f"kind {c}" for c in labels]) for role, (rows, labels) in data.items()}
    page = shardscore.run(**named).html()
    assert all(page.count(f">kind {at}</text>") == 2 for at in range(40))


def test_the_history_shows_a_failed_gate_and_charts_drift():
    data = harness.blobs()
    first = shardscore.run(**data)
    night = shardscore.run(data["train"], data["test"][0] + 3, baseline=first, max_drift=0.1)
    rows = [
        {"slot": f"2027-01-0{day}T02:00:00+00:00", "state": "succeeded", "reason": "It moved."}
        | {key: result.report[key] for key in ("job_id", "accuracy", "accuracy_interval", "drift")}
        | {"gate_passed": result.passed}
        for day, result in enumerate([first, night], 1)
    ]
    page = history_page("nightly", rows, set())
    assert re.search(r"<h1>nightly:\s+gate FAILED\s*</h1>", page)
    assert page.count("<td>gate FAILED</td>") == page.count("<td>succeeded</td>") == 1
    assert ("Drift from the baseline" in page, "the mix of predictions" in page) == (True, True)
