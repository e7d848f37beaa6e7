"""Users' models on real workers, of which one is killed midway."""

import signal
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shardscore
from shardscore.jobs.submit.submit import submit
from shardscore.storage import open_store
from tests import tiny_models
from tests.harness import blobs, family, send, until
from tests.tiny_models import counting_model, noted, python_model

DATA = blobs(train=120, test=90)


def fleet(cluster, *references):
    allowed = [word for name in references for word in ("--allow-python", name.split(":")[1])]
    cluster.fleet(2, "--count", 2, *allowed)


def finished_despite_a_kill(cluster, **options):
    job, snag = cluster.submit_snagged(1, shard_rows=20, **options)
    snag.wait()
    victim = cluster.worker_on(job, 1)
    snag.restore()
    send(family(victim["pid"]), signal.SIGKILL)
    result = job.wait(120)
    snag.release()
    return result


def predicted(result):
    return result.predictions["prediction"].to_pylist()


def test_a_cnn_and_its_export_give_their_own_predictions_and_compare_with_knn(cluster):
    cnn, random = tiny_models.keras_cnn(), np.random.default_rng(0)
    pictures, labels = random.integers(256, size=(90, 8, 8), dtype=np.uint8), np.arange(90) % 3
    expected = cnn.predict(pictures[..., None] / 255, verbose=0).argmax(axis=1).tolist()
    assert len(set(expected)) > 1
    cnn.save("cnn.keras")
    fleet(cluster)
    for model in ("cnn.keras", tiny_models.onnx_export("cnn.onnx", cnn)):
        options = {"test": (pictures, labels), "model_from": model, "input_scale": 1 / 255}
        result = finished_despite_a_kill(cluster, **options)
        assert predicted(result) == expected
    knn = shardscore.run((pictures, labels), (pictures, labels), k=1)
    assert shardscore.compare(result, knn)["paired"]


def test_a_pipeline_runs_only_on_workers_that_allow_its_module(cluster):
    np.savez("train.npz", *DATA["train"])
    module = python_model("""
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        def load():
            pipeline = make_pipeline(StandardScaler(), LogisticRegression())
            return pipeline.fit(*np.load("train.npz").values()).predict_proba
    """)
    model, other = f"python:{module}:load", counting_model("return batch")
    broken = counting_model("raise LookupError('no such layer')")
    fleet(cluster, model, broken)
    # The submitter is not allowed the module, so the trial is the job's first step.
    result = finished_despite_a_kill(cluster, test=DATA["test"], model_from=model)
    assert module not in sys.modules
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(*DATA["train"])
    assert predicted(result) == pipeline.predict(DATA["test"][0]).tolist()

    with pytest.raises(shardscore.InputError, match=f"--allow-python {other.split(':')[1]}"):
        cluster.submit(test=DATA["test"], model_from=other).wait(120)
    assert len(noted(other, "loads")) == 1  # By this process, which named it.

    job = submit(open_store(cluster.store), {"test": DATA["test"], "model_from": broken})
    with pytest.raises(shardscore.JobFailedError, match="no such layer"):
        shardscore.get_job(job.id).resume(cluster=True).wait(120)
    assert "in score" in shardscore.get_job(job.id).status()["error"]


def test_encoding_is_shared_out_and_survives_a_kill(cluster):
    encoder = counting_model(
        """
        if "37 " in " ".join(batch) and len(batch) < 16 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        return [[float(word) for word in text.split()[2:]] for text in batch]
        """,
        version="1",
    )
    tables = {
        role: pa.table(
            {
                "text": [f"{role} {at} {' '.join(map(str, row))}" for at, row in enumerate(rows)],
                "label": labels,
            }
        )
        for role, (rows, labels) in DATA.items()
    }
    fleet(cluster, encoder)
    options = tables | {"encoder": encoder, "k": 1, "shard_rows": 10}
    job = submit(open_store(cluster.store), options)
    assert job.plan.setup.model.unencoded.shards == 12
    result = shardscore.get_job(job.id).resume(cluster=True).wait(120)
    expected = KNeighborsClassifier(1).fit(*DATA["train"]).predict(DATA["test"][0])
    assert predicted(result) == expected.tolist()
    assert Path("killed").exists()
    loads = noted(encoder, "loads")
    assert len(loads) == len(set(loads)) >= 2
    noted(encoder, "rows")
    until(lambda: len(cluster.workers()) == 2)
    assert cluster.submit(**options | {"k": 3}).wait(120).report["rows"]["scored"] == 90
    assert sum(noted(encoder, "rows")) == 32  # The trial's, by which the submitter knows it again.


def test_an_encoder_over_folders_of_pictures_gives_the_neighbours_of_a_plain_script(cluster):
    random, arrays = np.random.default_rng(0), {}
    for role in ("train", "val"):
        arrays[role] = random.integers(256, size=(60, 8, 8), dtype=np.uint8), np.arange(60) // 20
        for at, (picture, label) in enumerate(zip(*arrays[role], strict=True)):
            Path(role, str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(f"{role}/{label}/{at:02}.png")
    cnn = tiny_models.keras_cnn(classes=12)
    encoder = tiny_models.onnx_export("encoder.onnx", cnn)
    fleet(cluster)
    options = {"encoder": encoder, "input_scale": 1 / 255, "metric": "cosine", "k": 1}
    result = finished_despite_a_kill(cluster, train="train", test="val", **options)
    session = onnxruntime.InferenceSession(encoder)
    train, test = (
        session.run(None, {"pictures": pictures[:, None] / np.float32(255)})[0]
        for pictures, _ in arrays.values()
    )
    knn = KNeighborsClassifier(1, metric="cosine").fit(train, arrays["train"][1])
    assert predicted(result) == knn.predict(test).tolist()
