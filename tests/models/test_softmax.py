import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import shardscore
from tests import harness


def probabilities(result):
    return np.array(result.predictions["probabilities"].to_pylist())


@pytest.mark.parametrize(
    ("scale", "scaler"), [("range", MinMaxScaler), ("standard", StandardScaler), ("none", None)]
)
@pytest.mark.parametrize("c", [0.01, 1, 100])
def test_lbfgs_finds_scikit_learns_optimum(scale, scaler, c):
    data = harness.blobs(features=12)
    for rows, _ in data.values():
        rows *= np.geomspace(0.01, 100, 12)
        rows[:, 0], rows[:, 1] = 7, rows[:, 1] + 1000
    (train, labels), test = data["train"], data["test"][0]
    result = shardscore.run(**data, model="softmax", scale=scale, c=c, probabilities=True)
    transform = (scaler() if scaler else StandardScaler(with_std=False)).fit(train).transform
    peer = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-10).fit(
        transform(train), labels
    )
    losses = -peer.predict_log_proba(transform(train))[np.arange(len(train)), labels]
    optimum = losses.mean() + np.square(peer.coef_).sum() / (2 * c * len(train))
    assert result.report["training"]["objective"] == pytest.approx(optimum, rel=1e-3)
    np.testing.assert_allclose(
        probabilities(result), peer.predict_proba(transform(test)), atol=0.02
    )


def test_a_second_job_reuses_the_fitted_model_whatever_its_shards():
    data = harness.blobs()
    first, second = (shardscore.run(**data, model="softmax", shard_rows=n) for n in (400, 37))
    assert first.predictions.equals(second.predictions)
    assert first.report["training"] == second.report["training"]


def test_c_is_chosen_on_training_rows_alone():
    data, options = harness.blobs(), {"model": "softmax", "c": [1e-5, 1, 100]}
    training = shardscore.run(**data, **options).report["training"]
    best = max(trial["validation_accuracy"] for trial in training["c_trials"])
    assert {t["c"]: t["validation_accuracy"] for t in training["c_trials"]}[training["c"]] == best
    alone = shardscore.run(**data, model="softmax", c=training["c"]).report["training"]
    assert training["objective"] == pytest.approx(alone["objective"], rel=1e-3)
    other = shardscore.run(data["train"], harness.blobs(seed=1)["test"], store="other", **options)
    assert other.report["training"]["c_trials"] == training["c_trials"]


def test_sgd_records_each_epoch_stops_early_and_writes_tensorboard_logs():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"solver": "sgd", "epochs": 500, "tolerance": 0.005, "validation_rows": 100}
    result = shardscore.run(**harness.blobs(), model="softmax", **options)
    epochs = result.report["training"]["epochs"]
    assert 2 < len(epochs) < 500
    assert epochs[-1]["validation_loss"] < epochs[0]["validation_loss"]
    assert result.report["inputs"]["train"]["rows"] == 500
    folder = result.save("out", tensorboard=True) / "tensorboard" / result.job_id
    logs = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    assert len(logs.Tensors("accuracy")) == len(epochs)


def test_one_class_and_a_tiny_memory_budget(monkeypatch):
    assert shardscore.run(([[0], [1]], ["a", "a"]), ([[5]], ["a"]), model="softmax").accuracy == 1
    resident = shardscore.run(**harness.blobs(), model="softmax")
    monkeypatch.setenv("SHARDSCORE_MEMORY_GB", "0.000001")
    streamed = shardscore.run(**harness.blobs(), model="softmax", store="other")
    assert streamed.predictions.equals(resident.predictions)


@pytest.mark.parametrize("classes", [2, 6])
@pytest.mark.parametrize("style", ["keras", "scikit-learn"])
def test_weights_from_other_libraries(classes, style):
    data = harness.blobs(features=6, classes=classes)
    peer = LogisticRegression().fit(data["train"][0], data["train"][1].astype(str))
    arrays = {"coef_": peer.coef_, "intercept_": peer.intercept_, "classes_": peer.classes_}
    if style == "keras":
        arrays = {"weights": peer.coef_.T, "bias": peer.intercept_, "classes": peer.classes_}
    np.savez("model.npz", **arrays)
    result = shardscore.run(test=data["test"], model_from="model.npz", probabilities=True)
    np.testing.assert_allclose(probabilities(result), peer.predict_proba(data["test"][0]))


def test_a_model_is_reused_from_its_job_and_from_its_export():
    train, test = (
        pd.DataFrame(x, columns=list("abcdef")).assign(label=y) for x, y in harness.blobs().values()
    )
    for model in ("knn", "softmax"):
        first = shardscore.run(train, test, model=model, scale="standard", out=model)
        for origin in [first.job_id, "softmax/model.npz"][: 1 + (model == "softmax")]:
            again = shardscore.run(test=test.iloc[:, ::-1], model_from=origin)
            assert again.predictions.equals(first.predictions)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": np.ones((6, 3))}, "bias"),
        ({"weights": np.ones((6, 3)), "bias": np.ones(4)}, "do not fit"),
        ({"weights": np.ones((5, 3)), "bias": np.ones(3)}, "6 features, but 5"),
        ({"weights": np.full((6, 3), np.nan), "bias": np.ones(3)}, "missing or infinite"),
        ({"weights": np.ones((6, 2)), "bias": np.ones(2), "classes": [1, 1]}, "distinct classes"),
    ],
)
def test_bad_weights_are_refused(arrays, message):
    np.savez("model.npz", **arrays)
    with pytest.raises(shardscore.InputError, match=message):
        shardscore.run(test=harness.blobs()["test"], model_from="model.npz")
