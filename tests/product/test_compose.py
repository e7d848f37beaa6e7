"""The commands in docker-compose.yml, as plain processes on loopback."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import redis
import yaml

from tests.harness import COMMAND, ROOT, command, free_port, require, until

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_the_services_score_a_job(cluster):
    require(shutil.which("redis-server"), "redis-server is not installed")
    port, server = free_port(), SERVICES["redis"]
    assert "ports" not in server
    local = f"redis-server - --port {port} --bind 127.0.0.1"
    script = server["command"][-1].replace("$$", "$").replace("redis-server -", local)
    cluster.spawn([*server["command"][:-1], script], REDISCLI_AUTH="secret")
    check = server["healthcheck"]["test"][1].replace("redis-cli", f"redis-cli -p {port}")
    until(
        lambda: (
            subprocess.call(check, shell=True, env=os.environ | {"REDISCLI_AUTH": "secret"}) == 0
        )
    )
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", port, retry=None).ping()
    url = re.sub(r"\$\{.*\}", "secret", SERVICES["worker"]["environment"]["SHARDSCORE_BROKER"])
    cluster.url = url.replace("@redis:6379", f"@127.0.0.1:{port}")
    cluster.spawn([*COMMAND, *SERVICES["worker"]["command"]])
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")
    cluster.submit(train="data.csv", test="data.csv", k=1).wait(120)
    assert "succeeded" in command(*SERVICES["submitter"]["command"]).stdout
