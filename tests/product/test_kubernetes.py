"""The manifests in deploy/, and their commands as plain processes. See also deploy/check.py."""

import signal
import urllib.request
from contextlib import suppress

import yaml

from tests.harness import COMMAND, ROOT, blobs, free_port, until

DEPLOY = ROOT / "deploy"


def load(path):
    return next(yaml.safe_load_all((DEPLOY / path).read_text()))


def pod(path):
    return load(path)["spec"]["template"]["spec"]


def test_each_kustomization_lists_exactly_the_files_beside_it():
    for name in ("base", "gpu", "keda"):
        kustomization = load(f"{name}/kustomization.yaml")
        patches = [patch["path"] for patch in kustomization.get("patches", [])]
        listed = {*kustomization["resources"], *patches, "kustomization.yaml"} - {"../base"}
        assert listed == {path.name for path in (DEPLOY / name).iterdir()}


def test_nothing_runs_as_root_and_passwords_come_from_the_secret():
    redis, common = pod("base/redis.yaml"), pod("base/common-pod.yaml")
    for spec in (redis, common):
        assert spec["securityContext"]["runAsNonRoot"]
        assert not spec["containers"][0]["securityContext"]["allowPrivilegeEscalation"]
    assert f"USER {common['securityContext']['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()
    secret = redis["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]
    assert {"secretRef": {"name": secret["name"]}} in common["containers"][0]["envFrom"]
    assert f":$({secret['key']})@" in common["containers"][0]["env"][0]["value"]


def test_the_backlog_wakes_a_worker_which_leaves_on_sigterm(cluster):
    common = pod("base/common-pod.yaml")["containers"][0]
    settings = load("base/kustomization.yaml")["configMapGenerator"][0]["literals"]
    variables = dict(line.split("=") for line in settings) | {"SHARDSCORE_STORE": cluster.store}
    query = load("keda/scaled-object.yaml")["spec"]["triggers"][0]["metadata"]["query"]
    gauge = query.removeprefix("max(").partition("{")[0]

    def get(url):
        with suppress(OSError), urllib.request.urlopen(url) as answer:
            return answer.read().decode()
        return ""

    def start(path):
        *words, address = pod(path)["containers"][0]["args"]
        assert address == f"0.0.0.0:{common['ports'][0]['containerPort']}"
        address = f"127.0.0.1:{free_port()}"
        process = cluster.spawn([*COMMAND, *words, address], **variables)
        until(lambda: get(f"http://{address}{common['livenessProbe']['httpGet']['path']}"))
        return process, f"http://{address}/metrics"

    def backlog():
        lines = get(metrics).splitlines()
        return next((float(line.split()[1]) for line in lines if line.startswith(gauge)), None)

    _, metrics = start("base/supervisor.yaml")
    job = cluster.submit(**blobs())
    assert until(backlog) > 0
    assert cluster.workers() == []
    worker, _ = start("base/worker.yaml")
    job.wait(120)
    until(lambda: backlog() == 0)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(60) == 0
