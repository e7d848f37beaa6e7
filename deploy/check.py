"""Apply the manifests to a real Kubernetes API server on loopback. No pod is run.

    micromamba create -y -n kube -c conda-forge kubernetes-server kubernetes-client etcd
    micromamba run -n kube .venv/bin/python deploy/check.py [KEDA_CRDS.yaml]

Unknown fields and warnings are errors, and each pod must pass the "restricted" security standard.
Without KEDA's definitions, the fields of the ScaledObject are not checked.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parent
STAND_IN_FOR_KEDA = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kubectl(*words: str, given: str = "") -> str:
    command = ["kubectl", "--warnings-as-errors", *words]
    return subprocess.run(command, input=given, text=True, capture_output=True, check=True).stdout


def use_only(server: str, token: str, folder: str) -> None:
    """Point kubectl at this server, so that it cannot touch a real cluster."""
    os.environ.update(KUBECONFIG=f"{folder}/config", KUBECACHEDIR=folder, no_proxy="127.0.0.1")
    authority = f"--certificate-authority={folder}/apiserver.crt"
    kubectl("config", "set-cluster", "check", f"--server={server}", authority)
    kubectl("config", "set-credentials", "check", f"--token={token}")
    kubectl("config", "set-context", "check", "--cluster=check", "--user=check")
    kubectl("config", "use-context", "check")


@contextmanager
def api_server() -> Iterator[None]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(open(f"{folder}/log", "wb"))

        def start(program: str, options: dict[str, object]) -> None:
            words = [f"--{name}={value}" for name, value in options.items()]
            process = subprocess.Popen([program, *words], stdout=log, stderr=log, cwd=folder)
            stack.enter_context(process)
            stack.callback(process.kill)

        etcd, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
        token, key = secrets.token_hex(), f"{folder}/accounts.key"
        Path(folder, "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        use_only(f"https://{port}", token, folder)
        start(
            "etcd",
            {
                "listen-client-urls": f"http://{etcd}",
                "advertise-client-urls": f"http://{etcd}",
                "listen-peer-urls": f"http://{peer}",
            },
        )
        start(
            "kube-apiserver",
            {
                "etcd-servers": f"http://{etcd}",
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "secure-port": port.partition(":")[2],
                "cert-dir": folder,
                "token-auth-file": "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": "check",
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "10.0.0.0/24",
                "disable-admission-plugins": "ServiceAccount",  # No controller makes the default.
            },
        )
        deadline = time.monotonic() + 90
        while subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode:
            if time.monotonic() > deadline:
                sys.exit(f"The API server did not start:\n{Path(folder, 'log').read_text()}")
            time.sleep(0.5)
        yield


def check(folder: Path) -> None:
    manifests = kubectl("kustomize", str(folder))
    applied = kubectl("apply", "--validate=strict", "--filename=-", given=manifests)
    deployments = [
        found for found in yaml.safe_load_all(manifests) if found["kind"] == "Deployment"
    ]
    for deployment in deployments:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": deployment["metadata"]}
        pod["spec"] = deployment["spec"]["template"]["spec"]
        kubectl("create", "--dry-run=server", "--filename=-", given=json.dumps(pod))
    objects = len(applied.splitlines())
    print(f"{folder.name}: {objects} objects accepted, and {len(deployments)} pods admitted")


def main(keda_definitions: str) -> None:
    with api_server():
        print(kubectl("version").splitlines()[-1])
        kubectl("create", "--filename=-", given=keda_definitions)
        kubectl("wait", "--for=condition=established", "crd/scaledobjects.keda.sh")
        for kustomization in sorted(DEPLOY.glob("*/kustomization.yaml")):
            check(kustomization.parent)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]).read_text() if sys.argv[1:] else STAND_IN_FOR_KEDA)
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(error.cmd)} failed:\n{error.stderr}")
