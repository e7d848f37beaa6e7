"""moto's server stands for S3, on loopback and with dummy credentials."""

import io
import sys
import urllib.request
from pathlib import Path

import boto3
import pandas as pd
import pytest

import shardscore
from shardscore.storage import open_store, s3
from tests.harness import blobs, free_port, until


@pytest.fixture
def bucket(cluster, monkeypatch):
    port = free_port()
    variables = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "REGION": "us-east-1"}
    variables |= {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    cluster.spawn([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port])

    def answers():
        try:
            return urllib.request.urlopen(variables["ENDPOINT_URL"])
        except OSError:
            return None

    until(answers).close()
    cluster.store = "s3://bucket/scores"
    resource = boto3.Session().resource("s3", endpoint_url=variables["ENDPOINT_URL"])
    return resource.create_bucket(Bucket="bucket")


def test_workers_share_nothing_but_redis_and_the_bucket(cluster, bucket, cli):
    data = blobs()
    for role, (x, y) in data.items():
        frame = pd.DataFrame(x).add_prefix("x").assign(label=y)
        for part, rows in enumerate((frame[:100], frame[100:])):
            bucket.upload_fileobj(
                io.BytesIO(rows.to_parquet(index=False)), f"in/{role}/{part}.parquet"
            )
    for host in "ab":
        Path(host).mkdir()
        cluster.fleet(1, prefix=["env", "-C", host], SHARDSCORE_CACHE=f"{cluster.folder}/{host}")
    inputs = {"train": "s3://bucket/in/train", "test": "s3://bucket/in/test/*.parquet"}
    result = cluster.submit(**inputs, shard_rows=10).wait(120, out="out")
    assert not list(Path().rglob(".shardscore"))
    assert len(result.report["workers"]) == 2
    assert result.predictions.equals(shardscore.run(**data, store="local").predictions)
    assert cli("gc", "--older-than", 0, "--json", "--store", cluster.store).json["jobs"] == [
        result.job_id
    ]
    assert not list(bucket.objects.filter(Prefix="scores/arrays"))
    with pytest.raises(shardscore.InputError, match="No such file"):
        cluster.submit(**inputs | {"test": "s3://bucket/absent.csv"})
    with pytest.raises(shardscore.StoreError, match="bucket's name"):
        shardscore.run(**data, store="s3://absent/scores")


def test_the_cache_is_bounded_and_a_bucket_must_honour_create_if_absent(
    cluster, bucket, monkeypatch
):
    store = open_store(cluster.store)
    assert [store.create("a", content * 600) for content in (b"1", b"2")] == [True, False]
    store.create("b", b"3" * 600)
    monkeypatch.setenv("SHARDSCORE_CACHE_GB", "0.000001")
    old = store.local_file("a")
    assert old.read_bytes() == b"1" * 600
    s3.os.utime(old, (0, 0))
    assert list(old.parent.iterdir()) == [old]
    assert [store.local_file("b")] == list(old.parent.iterdir())
    put = s3.obstore.store.S3Store.put
    monkeypatch.setattr(s3.obstore.store.S3Store, "put", lambda *given, **_: put(*given))
    with pytest.raises(shardscore.StoreError, match="If-None-Match"):
        shardscore.run(**blobs(), store=cluster.store)
