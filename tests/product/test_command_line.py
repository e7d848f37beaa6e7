import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import shardscore
from tests.harness import COMMAND, command

RUN = ["run", "--train", "data.csv", "--test", "data.csv", "--k", "1"]


@pytest.fixture(autouse=True)
def _data():
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], {"tensorflow", "numba", "numpy", "celery"}),
        (["status", "latest"], {"tensorflow", "numba", "numpy", "celery"}),
        (["submit", *RUN[1:]], {"tensorflow", "numba", "pandas"}),
        (RUN, {"tensorflow", "celery", "pandas"}),
    ],
)
def test_commands_import_only_what_they_need(cluster, cli, words, unwanted):
    cli("submit", *RUN[1:])
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *words], capture_output=True, text=True
    )
    assert ran.returncode == 0
    assert not unwanted & {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}


def test_progress_shows_only_on_a_terminal():
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, *RUN], stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"shards" in shown
    piped = command(*RUN)
    assert piped.stderr == ""
    assert Path(piped.stdout.split()[-1], "report.html").exists()


def test_version_and_completion(cli):
    assert shardscore.__version__ in cli("--version").out
    asked = {
        "_SHARDSCORE_COMPLETE": "bash_complete",
        "COMP_WORDS": "shardscore run --metric c",
        "COMP_CWORD": "3",
    }
    assert command(env=os.environ | asked).stdout == "plain,cosine\n"


def test_a_job_file_gives_defaults_and_its_paths_start_from_its_folder(cli):
    Path("config").mkdir()
    Path("config/job.toml").write_text(
        'train = "../data.csv"\ntest = "../data.csv"\nk = 2\nmetric = "l1"'
    )
    options = cli("run", "--job-file", "config/job.toml", "--k", 1, "--json").json["options"]
    assert (options["k"], options["metric"]) == ([1], "l1")
    Path("config/job.toml").write_text("metrik = 1")
    assert "Did you mean metric?" in cli(*RUN, "--job-file", "config/job.toml", code=2).err


def test_what_a_users_model_prints_stays_out_of_the_json(cli):
    Path("noisy.py").write_text("def load():\n    return lambda x: print('1/1') or x * [[-1, 1]]")
    printed = cli(
        "run",
        "--test",
        "data.csv",
        "--model-from",
        "python:noisy:load",
        "--classes",
        "a,b",
        "--json",
    )
    assert (printed.json["accuracy"], "1/1" in printed.err) == (1, True)
