"""Counts from a separate brute-force search, on all of MNIST and on real sentence embeddings."""

import pytest

import shardscore

VARIANTS = [*((k, "uniform") for k in (1, 3, 5, 7, 9)), (4, "distance"), (5, "distance")]
COUNTS = {
    ("l2", "none"): [9691, 9705, 9688, 9694, 9659, 9714, 9691],
    ("l1", "none"): [9631, 9633, 9618, 9615, 9597, 9659, 9629],
    ("l2", "standard"): [9434, 9452, 9443, 9433, 9429, 9489, 9450],
}


@pytest.fixture
def files(data_folder):
    stems = {"train": "train-images-idx3", "train_labels": "train-labels-idx1"}
    stems |= {"test": "t10k-images-idx3", "test_labels": "t10k-labels-idx1"}
    return {name: data_folder / f"mnist/{stem}-ubyte.gz" for name, stem in stems.items()}


@pytest.fixture
def sections(data_folder):
    return {name: data_folder / f"debian-sections/{name}.parquet" for name in ("train", "test")}


@pytest.mark.parametrize(("metric", "scale"), COUNTS)
def test_mnist_in_process_and_on_two_workers(files, metric, scale):
    options = files | {"k": "1,3,4,5,7,9", "weights": "uniform,distance"}
    here = shardscore.run(**options, metric=metric, scale=scale)
    correct = {(v["k"], v["weights"]): v["correct"] for v in here.report["variants"]}
    assert [correct[variant] for variant in VARIANTS] == COUNTS[metric, scale]
    there = shardscore.run(**options, metric=metric, scale=scale, workers=2, shard_rows=333)
    assert there.predictions.equals(here.predictions)
    assert len(there.report["workers"]) == 2


def test_embeddings_by_dinos_protocol(sections):
    options = {"metric": "cosine", "weights": "temperature", "k": [10, 20, 100, 200]}
    report = shardscore.run(**sections, **options, id="package").report
    assert [v["correct"] for v in report["variants"]] == pytest.approx(
        [6111, 6221, 6366, 6378], abs=4
    )
    assert report["repeats"]["rows"] == 674


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("files", {"metric": "l2"}),
        ("files", {"metric": "l1", "test_rows": 250}),
        ("sections", {"metric": "cosine", "k": 20}),
    ],
)
def test_both_engines_agree(request, data, options):
    options = request.getfixturevalue(data) | options | {"neighbours": True}
    results = [shardscore.run(**options, engine=engine) for engine in ("numba", "tensorflow")]
    assert results[0].predictions.equals(results[1].predictions)
    assert [r.report["workers"][0]["engine"] for r in results] == ["numba", "tensorflow"]


@pytest.mark.parametrize(
    ("data", "optimum", "correct"), [("files", 0.23203, 9256), ("sections", 1.08031, 7020)]
)
def test_softmax_reaches_its_optimum(request, data, optimum, correct):
    report = shardscore.run(**request.getfixturevalue(data), model="softmax").report
    assert optimum - 1e-5 <= report["training"]["objective"] <= optimum * 1.001
    assert report["correct"] == pytest.approx(correct, abs=15)
