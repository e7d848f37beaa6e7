"""The S3 store, behind a proxy that injects faults. Its time limits are scaled down here."""

import io
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha1
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardscore
from shardscore.errors import DamagedFileError, StoreError
from shardscore.storage import open_store, s3, s3_client, s3_upload
from shardscore.storage.arrays import map_array, store_array
from shardscore.storage.store import StoreUnavailableError
from tests.harness import blobs, serving
from tests.s3_servers import KEY, aws_variables, faulty_proxy, s3_server

SLOW_DOWN = (503, "SlowDown")
LEAST_PART_BYTES = 5 * 2**20


@pytest.fixture(scope="module")
def server():
    with s3_server() as started:
        yield started


@pytest.fixture
def bucket(server):
    return server[1]


@pytest.fixture
def proxy(server, monkeypatch):
    with faulty_proxy(server[0]) as started:
        for name, value in aws_variables(started.url).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(s3_client, "FIRST_CONTACT_SECONDS", 0.1)
        yield started
    s3_client._shared_client.cache_clear()


@pytest.fixture
def location(proxy):
    return f"s3://bucket/{secrets.token_hex(4)}"


@pytest.fixture
def store(location):
    return open_store(location)


def cached_files():
    return list(Path(os.environ["SHARDSCORE_CACHE"], "files").iterdir())


def test_workers_share_nothing_but_redis_and_the_bucket(cluster, bucket, location, cli):
    data, cluster.store = blobs(), location
    for role, (x, y) in data.items():
        frame = pd.DataFrame(x).add_prefix("x").assign(label=y)
        for part, rows in enumerate((frame[:100], frame[100:])):
            bucket.put_object(Key=f"in/{role}/{part}.parquet", Body=rows.to_parquet(index=False))
    for host in "ab":
        Path(host).mkdir()
        cluster.fleet(1, prefix=["env", "-C", host], SHARDSCORE_CACHE=f"{cluster.folder}/{host}")
    inputs = {"train": "s3://bucket/in/train", "test": "s3://bucket/in/test/*.parquet"}
    result = cluster.submit(**inputs, shard_rows=10).wait(120, out="out")
    assert not list(Path().rglob(".shardscore"))
    assert len(result.report["workers"]) == 2
    assert result.predictions.equals(shardscore.run(**data, store="local").predictions)
    removed = cli("gc", "--older-than", 0, "--json", "--store", location).json
    assert removed["jobs"] == [result.job_id]
    assert open_store(location).files("arrays") == []
    with pytest.raises(shardscore.InputError, match="No such file"):
        cluster.submit(**inputs | {"test": "s3://bucket/absent.csv"})


def test_listings_follow_pages_and_stay_inside_their_folder(store, bucket, proxy, monkeypatch):
    for path in ("a/1", "a/b/2", "a/c d+é", "ab/3"):
        store.create(path, b"12")
    pages = s3.S3Store._pages
    monkeypatch.setattr(s3.S3Store, "_pages", lambda *given, **kw: pages(*given, **kw, MaxKeys=2))
    assert (store.names("a"), store.names("absent")) == (["1", "b", "c d+é"], [])
    assert sorted(path for path, _, _ in store.files("a")) == ["a/1", "a/b/2", "a/c d+é"]
    assert any("continuation-token" in request for request in proxy.requests)
    store.delete_folder("a")
    assert [entry[:2] for entry in store.files("")] == [("ab/3", 2)]


def test_one_of_many_rivals_wins(store):
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda n: store.create("a", b"%d" % n), range(4)))
    assert (sum(won), int(store.read("a"))) == (1, won.index(True))


def test_a_server_must_honour_create_if_absent(location, proxy):
    proxy.fault = lambda request: request.headers.__delitem__("If-None-Match")
    if os.environ.get("TEST_SEAWEEDFS"):
        pytest.skip("SeaweedFS checks signatures, so the proxy cannot drop a header.")
    with pytest.raises(StoreError, match="If-None-Match"):
        shardscore.run(**blobs(), store=location)


def test_opening_a_store_writes_nothing(store, proxy):
    store.create("store.json", b'{"format": 1, "id": "old"}')
    proxy.requests.clear()
    opened = open_store(store.location)
    assert (opened.format, opened.id) == (1, "old")
    assert {request.split()[0] for request in proxy.requests} == {"GET"}
    opened.mark_current_format()
    assert (store.format, store.id) == (3, "old")


@pytest.mark.parametrize(
    "fault", ["reset", SLOW_DOWN, "lose answer", (409, "ConditionalRequestConflict")], ids=str
)
def test_a_write_knows_whether_it_won_through_any_fault(store, proxy, fault):
    for expected in (True, False):
        remaining = proxy.fail_next(fault)
        assert store.create("a", b"the same bytes") is expected
        assert not remaining


def test_a_server_that_hangs_up_on_a_late_rival_is_not_an_outage(store, proxy):
    store.create("a", b"1")
    proxy.fault = lambda request: "reset" if request.command == "PUT" else None
    assert not store.create("a", b"2")


@pytest.mark.parametrize("fault", ["reset", "cut", "stall", (429, "TooManyRequests")], ids=str)
def test_a_read_is_whole_through_any_fault(location, proxy, monkeypatch, fault):
    monkeypatch.setattr(s3_client, "READ_SECONDS", 1)
    monkeypatch.setattr(s3, "_RANGE_BYTES", 300)
    store, content = open_store(location), np.random.default_rng(0).bytes(1000)
    store.create("a", content)
    for read in (store.read, lambda path: store.local_file(path).read_bytes()):
        remaining = proxy.fail_next(fault, when=lambda request: request.command == "GET")
        assert (read("a"), remaining) == (content, [])


def test_a_run_rides_out_an_outage_from_its_first_request(location, proxy):
    end = time.monotonic() + 1.5
    proxy.fault = lambda _: SLOW_DOWN if time.monotonic() < end else None
    result = shardscore.run(**blobs(), store=location)
    assert result.predictions.equals(shardscore.run(**blobs(), store="local").predictions)


def test_a_longer_outage_is_told_apart_from_a_refusal(store, proxy, monkeypatch):
    monkeypatch.setenv("SHARDSCORE_OUTAGE_SECONDS", "0.2")
    proxy.fault = lambda _: SLOW_DOWN
    with pytest.raises(StoreUnavailableError, match="SlowDown"):
        store.create("a", b"")
    proxy.fault = lambda _: (403, "SignatureDoesNotMatch")
    proxy.requests.clear()
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as raised:
        store.create("a", b"")
    assert (isinstance(raised.value, StoreUnavailableError), len(proxy.requests)) == (False, 1)


def test_a_wrong_bucket_or_endpoint_fails_on_first_use(proxy, monkeypatch):
    monkeypatch.setenv("SHARDSCORE_OUTAGE_SECONDS", "1e6")
    with pytest.raises(shardscore.InputError, match="does not name a bucket"):
        open_store("s3:///scores")
    with pytest.raises(StoreError, match=r"NoSuchBucket.*bucket's name"):
        open_store("s3://absent/scores")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(StoreError, match="AWS_ENDPOINT_URL"):
            open_store("s3://bucket/scores")


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"])
def test_every_name_for_the_endpoint_is_honoured(proxy, monkeypatch, name):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv(name, proxy.url)
    assert s3_client.S3Client().api.meta.endpoint_url == proxy.url  # This sends no request.


def test_a_large_file_goes_up_in_parts_and_still_the_first_wins(store, bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", LEAST_PART_BYTES)
    content = np.random.default_rng(0).bytes(2 * LEAST_PART_BYTES + 1)
    remaining = proxy.fail_next("reset", when=lambda request: "partNumber=2" in request.path)
    assert store.create("a", lambda file: file.write(content))
    assert (sum("partNumber" in request for request in proxy.requests), remaining) == (4, [])
    assert not store.create("a", content[::-1])
    assert not store.create("a", content[:LEAST_PART_BYTES])
    assert store.local_file("a").read_bytes() == content
    assert not list(bucket.multipart_uploads.all())
    proxy.fail_next("lose answer", when=lambda r: r.command == "POST" and "uploadId" in r.path)
    assert store.create("b", content)


def test_ranged_reads_are_few_and_bound_to_one_version(store, proxy):
    content = np.random.default_rng(0).bytes(2**21)
    store.create("a", content)
    file = store.open(store.listing("")[0])
    proxy.requests.clear()
    assert b"".join(iter(lambda: file.read(1000), b"")) == content
    assert len(proxy.requests) == 6
    assert (file.seek(-5, io.SEEK_END), file.read(9)) == (len(content) - 5, content[-5:])
    assert (file.seek(7), file.readline()) == (7, io.BytesIO(content[7:]).readline())
    store.replace("a", content[::-1])
    with pytest.raises(s3.ChangedError, match="changed while"):
        file.read()


def test_a_bad_cached_copy_is_fetched_again_and_the_bucket_is_left_alone(store, proxy):
    values = np.arange(100)
    array = store_array(store, lambda: [values], values.dtype, [100], lambda _: None)
    map_array(store, array)
    cached_files()[0].write_bytes(bytes(1000))
    proxy.requests.clear()
    assert np.array_equal(map_array(store, array), values)
    assert [request.split()[0] for request in proxy.requests] == ["HEAD", "GET"]
    with pytest.raises(DamagedFileError):
        store.local_file(array.path, lambda _: False)
    assert (cached_files(), store.exists(array.path)) == ([], True)


def test_a_host_never_takes_its_old_copy_for_a_rewritten_file(store, bucket):
    store.create("report.json", b"first")
    assert store.local_file("report.json").read_bytes() == b"first"
    bucket.put_object(
        Key=f"{store.location.removeprefix('s3://bucket/')}/report.json", Body=b"later"
    )
    assert store.local_file("report.json").read_bytes() == b"later"


def test_a_cache_that_cannot_be_written_is_named(store):
    store.create("a", b"1")
    Path(os.environ["SHARDSCORE_CACHE"]).touch()
    with pytest.raises(StoreError, match="SHARDSCORE_CACHE"):
        store.local_file("a")


def python(program, **variables):
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, check=True, timeout=60
    )


def test_a_forked_child_can_use_its_parents_store(store):
    python(f"""
import multiprocessing
from shardscore.storage import open_store
store = open_store({store.location!r})
store.create("parent", b"1")
child = multiprocessing.get_context("fork").Process(target=store.create, args=("child", b"2"))
child.start()
child.join(30)
child.kill()
""")
    assert store.names("") == ["child", "parent"]


@pytest.fixture
def no_keys(proxy, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.path.abspath("config"))


@pytest.mark.usefixtures("no_keys")
def test_credentials_come_from_a_profile_or_are_asked_for(location, monkeypatch):
    with pytest.raises(StoreError, match="Unable to locate credentials"):
        open_store(location)
    monkeypatch.setenv("AWS_PROFILE", "team")
    with pytest.raises(StoreError, match=r"profile \(team\) could not be found"):
        open_store(location)
    Path("config").write_text(
        f"[profile team]\naws_access_key_id={KEY}\naws_secret_access_key={KEY}"
    )
    assert open_store(location).create("a", b"1")


@pytest.mark.usefixtures("no_keys")
def test_credentials_come_from_single_sign_on(location, proxy):
    class Portal(BaseHTTPRequestHandler):
        def do_GET(self):
            keys = {"accessKeyId": KEY, "secretAccessKey": KEY, "sessionToken": ""}
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"roleCredentials": keys | {"expiration": 4e12}}).encode())

    Path("config").write_text(
        "[default]\nsso_start_url=start\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=r"
    )
    token = Path(f".aws/sso/cache/{sha1(b'start').hexdigest()}.json")
    token.parent.mkdir(parents=True)
    token.write_text('{"accessToken": "token", "expiresAt": "2099-01-01T00:00:00Z"}')
    with serving(Portal) as portal:
        program = f"from shardscore.storage import open_store; open_store({location!r}).id"
        python(program, HOME=os.getcwd(), AWS_ENDPOINT_URL_SSO=portal)
    assert any(request.startswith("PUT") for request in proxy.requests)


def test_a_batch_delete_carries_the_checksum_that_many_servers_demand(store, proxy):
    def demand_md5(request):
        if "?delete" in request.path and "Content-MD5" not in request.headers:
            return 400, "MissingContentMD5"
        return None

    proxy.fault = demand_md5
    store.create("folder/a", b"1")
    store.delete_folder("folder")
    assert store.names("folder") == []


def test_an_upload_whose_completion_conflicts_starts_again(store, proxy, monkeypatch):
    def conflict_with_the_first(request):
        if request.command == "POST" and "uploadId" in request.path:
            completed.append(request.path)
            return (409, "ConditionalRequestConflict") if request.path == completed[0] else None
        return None

    monkeypatch.setattr(s3_upload, "PART_BYTES", LEAST_PART_BYTES)
    monkeypatch.setenv("SHARDSCORE_OUTAGE_SECONDS", "3")
    proxy.fault, completed = conflict_with_the_first, []
    assert store.create("a", bytes(LEAST_PART_BYTES + 1))
    assert (store.size("a"), len(completed)) == (LEAST_PART_BYTES + 1, 2)
