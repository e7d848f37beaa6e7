"""The wheel, installed away from the checkout. It borrows this environment's dependencies."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.harness import ROOT

FOLDERS = ("shardscore", "jobs", "models", "storage", "workers")


def run(*words):
    ran = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": "."}
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_the_wheel_is_whole_and_runs_beside_a_users_own_modules(tmp_path):
    for name in FOLDERS:
        shutil.copytree(
            ROOT / name, f"source/{name}", symlinks=True, ignore=lambda *_: ["__pycache__"]
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    files = (path.relative_to("source") for path in Path("source").glob("*/**/*") if path.is_file())
    expected = {
        f"shardscore/{path}".replace("shardscore/shardscore/", "shardscore/") for path in files
    }
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", "./source")
    (wheel,) = Path().glob("*.whl")
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected

    run(sys.executable, "-m", "venv", "--without-pip", "clean")
    run(*pip, "--python", "clean/bin/python", "install", "--no-index", "--no-deps", wheel)
    packages = next(Path("clean").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    for name in FOLDERS[1:]:
        Path(f"{name}.py").write_text("raise SystemExit('The wrong module was imported.')")
    where = run("clean/bin/python", "-c", "import shardscore.jobs.job as job; print(job.__file__)")
    assert where.startswith(str(tmp_path / "clean"))
    reports = json.loads(run("clean/bin/shardscore", "demo", "--workers", "2", "--json"))
    assert reports["knn"]["correct"] == 1834
    assert reports["softmax"]["accuracy"] > 0.86
    assert "Accuracy 91.70%" in run("clean/bin/shardscore", "report", reports["knn"]["job_id"])
