"""S3 on loopback with dummy credentials, and a proxy that puts faults in front of it.

The server is moto's, or SeaweedFS if TEST_SEAWEEDFS holds the path of its `weed` program.
"""

import http.client
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import boto3
import botocore.exceptions
import psutil
from botocore.config import Config

from tests.harness import free_port, serving, until

KEY = "dummy"


def aws_variables(endpoint):
    """Settings under which no client asks a real profile, AWS or the instance metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:1",
    }


def _seaweedfs_command(program, folder, address, port):
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}]}
    with open(f"{folder}/users.json", "w") as users:
        json.dump({"identities": [identity | {"actions": ["Admin"]}]}, users)
    options = {
        "ip": address,
        "ip.bind": address,
        "dir": folder,
        "master.telemetry": "false",
    }
    options |= {"master.volumeSizeLimitMB": 256, "volume.max": 1000, "volume.minFreeSpace": 0}
    for part in ("master", "volume", "filer", "s3"):
        options |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    options |= {f"{part}.localSocket": f"{folder}/{part}.sock" for part in ("filer", "s3")}
    options |= {"s3.port": port, "s3.port.iceberg": 0, "s3.config": f"{folder}/users.json"}
    return [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]


@contextmanager
def s3_server(address="127.0.0.1"):
    """Yield a server's URL and boto3's resource for its one bucket, which is named `bucket`."""
    port = free_port()
    url = f"http://{address}:{port}"
    session = boto3.Session(KEY, KEY, region_name="us-east-1")
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    bucket = session.resource("s3", endpoint_url=url, config=config).Bucket("bucket")

    def takes_writes():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            bucket.create()
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return bucket.put_object(Key=secrets.token_hex(4), Body=b"ready", IfNoneMatch="*")

    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        command = [sys.executable, "-m", "moto.server", "-H", address, "-p", str(port)]
        if program := os.environ.get("TEST_SEAWEEDFS"):
            command = _seaweedfs_command(program, folder, address, port)
        variables = os.environ | aws_variables(url)
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=variables) as server:
            try:
                until(takes_writes)
                yield url, bucket
            finally:
                for connection in psutil.Process(server.pid).net_connections("unix"):
                    if "seaweedfs" in connection.laddr:  # It makes these outside its own folder.
                        Path(connection.laddr).unlink(missing_ok=True)
                server.kill()
                bucket.meta.client.close()


class FaultyProxy:
    """Passes requests on, unless `fault(request)` names something else to do:

    - `(status, code)`: answer with that error
    - "reset": close the connection
    - "stall": never answer
    - "lose answer": pass the request on, and then answer 500
    - "cut": send half of the answer
    """

    def __init__(self):
        self.fault = lambda request: None
        self.requests = []
        self.closed = threading.Event()

    def fail_next(self, *faults, when=lambda request: True):
        remaining = list(faults)
        self.fault = lambda request: remaining.pop(0) if remaining and when(request) else None
        return remaining


@contextmanager
def faulty_proxy(upstream):
    proxy = FaultyProxy()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            proxy.requests.append(f"{self.command} {self.path}")
            fault = proxy.fault(self)
            if fault == "stall":
                proxy.closed.wait()
            if fault in ("reset", "stall"):
                return None
            if isinstance(fault, tuple):
                return self.refuse(*fault)
            with closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                content = answer.read()
            if fault == "lose answer":
                return self.refuse(500, "InternalError")
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            sent = content[: len(content) // 2] if fault == "cut" else content
            return self.answer(answer.status, headers, sent)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

        def handle(self):
            with suppress(ConnectionError):  # When either end hangs up, hang up on the other.
                super().handle()

        def refuse(self, status, code):
            self.answer(status, [], f"<Error><Code>{code}</Code></Error>".encode())

        def answer(self, status, headers, content):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    with serving(Handler) as proxy.url:
        try:
            yield proxy
        finally:
            proxy.closed.set()
