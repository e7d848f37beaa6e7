import json
import os
import signal
import socket
import sys
from dataclasses import dataclass

import hypothesis
import pytest

from benchmarks import common
from shardscore import cli as command_line
from tests import harness, s3_servers

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Under nohup or in the background these are ignored, and the processes that tests interrupt would
# inherit that. They do not inherit a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder and store, and a broker and a mirror that refuse connections."""
    for name in [name for name in os.environ if name.startswith(("SHARDSCORE_", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("SHARDSCORE_BROKER", f"redis://{address}/0")
        monkeypatch.setenv("SHARDSCORE_MIRROR", f"http://{address}")
        monkeypatch.setenv("SHARDSCORE_CACHE", str(tmp_path / "cache"))
        for name, value in s3_servers.aws_variables(f"http://{address}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield


@pytest.fixture(scope="session")
def data_folder():
    harness.require(common.DATA.is_dir(), f"the data sets are not in {common.DATA}")
    return common.DATA


@pytest.fixture(scope="session")
def mnist(data_folder):
    return common.mnist()


@dataclass
class Printed:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process, and check its exit code."""

    def run(*words, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["shardscore", *map(str, words)])
        printed = Printed(command_line.invoke(), *capsys.readouterr())
        assert printed.code == code, printed.err
        return printed

    return run


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Real Redis, with no worker yet."""
    with harness.Cluster(tmp_path) as started:
        monkeypatch.setenv("SHARDSCORE_BROKER", started.url)
        yield started
