"""Which model a job runs, what it is fed, and which baseline it is judged by."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardscore
from shardscore import InputError
from tests.harness import blobs
from tests.tiny_models import keras_cnn, onnx_identity, onnx_model, python_model, tensor

LABELS = np.arange(64) % 2
ROWS = np.column_stack([0.5 - LABELS, LABELS - 0.5]) * np.linspace(1, 2, 64)[:, None]


def weighted(version=None):
    """A model that reads its weights when it is imported."""
    np.save("weights.npy", np.eye(2))
    source = f"version = {version!r}\nW = np.load('weights.npy')\ndef load():\n"
    return f"python:{python_model(source + '    return lambda x: x @ W')}:load"


def replace_weights():
    np.save("weights.npy", np.eye(2)[::-1] * [1, 3])


def test_a_job_that_failed_its_gate_does_not_take_a_name():
    data = blobs()
    good = shardscore.run(**data, k=15, name="prod")
    bad = {"train": (data["train"][0], np.roll(data["train"][1], 1)), "test": data["test"]}
    for baseline in ("prod", "prod", "latest"):
        assert not shardscore.run(**bad, name="prod", baseline=baseline).passed
    assert shardscore.run(test=data["test"], model_from="prod").accuracy == good.accuracy
    assert not shardscore.get_job("prod").result().passed


def test_a_fleet_loads_a_python_model_anew_for_each_job(cluster):
    model = weighted()
    job = {"test": (ROWS, LABELS), "model_from": model, "classes": "0,1", "shard_rows": 8}
    cluster.fleet(1, "--count", 1, "--allow-python", model.split(":")[1])
    assert cluster.submit(**job).wait(120).accuracy == 1
    replace_weights()
    assert cluster.submit(**job).wait(120).accuracy == 0


def test_a_worker_with_other_weights_than_the_trials_fails_the_job(cluster):
    model = weighted()
    job = cluster.submit(test=(ROWS, LABELS), model_from=model)
    replace_weights()
    cluster.fleet(1, "--count", 1, "--allow-python", model.split(":")[1])
    with pytest.raises(InputError, match="has changed"):
        job.wait(120)
    np.save("weights.npy", np.eye(2))
    assert job.resume().wait(120).accuracy == 1


def test_resume_does_not_merge_two_models():
    def stop(step, done, total):
        if done:
            raise KeyboardInterrupt

    np.savez("rows.npz", x=ROWS, y=LABELS)
    model = weighted()
    with pytest.raises(KeyboardInterrupt):
        shardscore.run(test="rows.npz", model_from=model, shard_rows=4, progress=stop)
    replace_weights()
    with pytest.raises(InputError, match="has changed"):
        shardscore.get_job("latest").resume(allow_python=[model.split(":")[1]])


@pytest.mark.parametrize("version", [None, "1"])
def test_an_old_encoders_features_never_meet_a_new_ones(version):
    encoder = weighted(version)
    job = {"train": (ROWS, LABELS), "test": (ROWS * 1.01, LABELS), "encoder": encoder}
    first = shardscore.run(**job)
    replace_weights()
    with pytest.raises(InputError, match="has changed"):
        shardscore.run(test=ROWS * 1.02, model_from=first, allow_python=[encoder.split(":")[1]])
    assert shardscore.run(**job | {"test": (ROWS * 1.03, LABELS)}).accuracy == 1


def test_a_random_model_goes_by_its_version_and_says_so():
    source = "def load():\n    return lambda x: x + np.random.default_rng().normal(size=x.shape)"
    module = python_model(source)
    first = shardscore.run(test=ROWS, model_from=f"python:{module}:load")
    assert "random" in repr(first)
    assert shardscore.run(test=ROWS, model_from=first, allow_python=[module]).passed


def test_each_run_imports_the_module_that_is_there_now(monkeypatch, tmp_path):
    def prediction(folder, sign):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        if sign:
            Path("signs_of_mine.py").write_text(f"SIGN = {sign}1")
            source = "from signs_of_mine import SIGN\ndef load():\n    return lambda x: x * SIGN"
            Path("model_of_mine.py").write_text(source)
        result = shardscore.run(test=ROWS[:1], model_from="python:model_of_mine:load")
        return result.predictions["prediction"][0].as_py()

    monkeypatch.setattr("sys.dont_write_bytecode", False)
    steps = [("a", "+"), ("a", "-"), ("b", "+"), ("a", None)]
    assert [prediction(*step) for step in steps] == [0, 1, 0, 1]
    with pytest.raises(InputError, match="no module 'model_of_mine'"):
        prediction("c", None)


def test_features_are_not_shared_between_types_that_a_model_can_tell_apart():
    source = "version = 1\ndef load():\n    return lambda x: np.full((len(x), 1), x.itemsize / 2)"
    pictures = np.arange(64, dtype="u1").reshape(4, 4, 4)
    job = {"encoder": f"python:{python_model(source)}:load", "k": 1}
    found = shardscore.neighbours(pictures, pictures.astype("f4"), **job).neighbours
    assert found["distances"].to_pylist() == [[1.5]] * 4


@pytest.mark.parametrize("where", [[], ["--workers", 1]])
def test_a_model_cannot_end_the_command_with_success(cli, where):
    source = "import sys\ndef load():\n    return lambda x: sys.exit() if 7 in x else x"
    np.savez("rows.npz", x=np.vstack([ROWS, [7, 7]]), y=[*LABELS, 0])
    model = f"python:{python_model(source)}:load"
    assert "sys.exit" in cli("run", "--test", "rows.npz", "--model-from", model, *where, code=2).err


def test_a_model_that_changes_folder_moves_nothing_else(tmp_path):
    Path("assets").mkdir(), np.save("assets/w.npy", np.eye(2))
    source = "import os\ndef load():\n    os.chdir('assets')\n"
    model = python_model(source + "    return lambda x: x @ np.load('w.npy')")
    assert shardscore.run(test=(ROWS, LABELS), model_from=f"python:{model}:load", out="out").passed
    assert (os.getcwd(), Path("out/report.json").exists()) == (str(tmp_path), True)


def test_the_range_of_pixels_is_a_doubt_unless_something_settles_it():
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype="u1")
    nodes = [("GlobalAveragePool", ["x"], "y", {})]
    model = onnx_model("m.onnx", nodes, [tensor("x", ["n", 3, 8, 8])], ["y"])
    for options in ({"model_from": model}, {"model_from": model, "input_mean": 0.485}):
        with pytest.raises(InputError, match="input_scale='1/255'"):
            shardscore.run(test=pixels, **options)
    with pytest.raises(InputError, match="input_scale='1/255'"):
        shardscore.neighbours(pixels.astype("f4"), encoder=model, k=1)
    assert shardscore.run(test=pixels, model_from=model, input_scale=1).passed
    shardscore.neighbours(pixels / 255, encoder=model, k=1)
    report = shardscore.neighbours(pixels, encoder=model, k=1, input_scale="1/255").report
    assert report["options"]["input_scale"] == 1 / 255


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_rescaling_layer_at_any_depth_settles_the_range():
    cnn = keras_cnn()
    from keras import Input, Sequential, layers

    inner = Sequential([Input((8, 8, 1)), layers.Rescaling(1 / 255)])
    scaled = Sequential([Input((8, 8, 1)), inner, cnn])
    cnn.save("raw.keras"), scaled.save("scaled.keras"), scaled.export("scaled", verbose=False)
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 8), dtype="u1")
    for model in ("scaled.keras", "scaled"):
        assert shardscore.run(test=pixels, model_from=model).report["rows"]["scored"] == 5
    with pytest.raises(InputError, match="input_scale"):
        shardscore.run(test=pixels, model_from="raw.keras")


def drift(first, **job):
    return shardscore.run(**job, baseline=first, max_drift=0.1).report["drift"]["measures"]


def test_drift_among_many_classes_is_seen():
    train = np.arange(500.0)[:, None], np.arange(500)
    random = np.random.default_rng(0)
    night = lambda low: {"train": train, "test": random.integers(low, low + 250, (2000, 1)), "k": 1}  # noqa: E731
    first = shardscore.run(**night(0))
    assert drift(first, **night(250))["predictions"]["tripped"]
    assert not drift(first, **night(0))["predictions"]["tripped"]


@pytest.mark.parametrize("options", [{}, {"scale": "standard", "weights": "distance"}])
@pytest.mark.parametrize("step", [0, 0.1])
def test_rounding_is_no_drift(options, step):
    random = np.random.default_rng(0)
    train = np.arange(4000).reshape(-1, 2) * 0.7 + 0.1, random.integers(2, size=2000)
    options = options | {"train": train, "k": 1}
    first = shardscore.run(test=train[0][:30].repeat(20, 0) + step, **options)
    measures = drift(first, test=(train[0][:30].repeat(20, 0) + step).astype("f4"), **options)
    assert [shift["distance"] for shift in measures.values()] == [0, 0, 0]


def test_distances_from_different_encoders_are_not_compared():
    data = blobs()
    first = shardscore.run(**data, encoder=onnx_identity("same.onnx", ["n", 6]))
    nodes = [("Add", ["x", "x"], "y", {})]
    double = onnx_model("double.onnx", nodes, [tensor("x", ["n", 6])], ["y"])
    assert list(drift(first, **data, encoder=double)) == ["predictions", "confidence"]
    assert "nearest_distance" in drift(first, **data, encoder="same.onnx")


def test_a_float_picture_with_a_hole_is_a_bad_row():
    Path("set/a").mkdir(parents=True)
    for at, value in enumerate([1, 2, np.nan]):
        Image.fromarray(np.full((4, 4), value, "f4")).save(f"set/a/{at}.tiff")
    result = shardscore.run((np.ones((1, 4, 4)), ["a"]), "set", k=1)
    assert result.rejected["reason"].to_pylist() == ["missing value in column 'image'"]
    with pytest.raises(InputError, match=r"a/2\.tiff"):
        shardscore.run("set", np.ones((1, 4, 4)), k=1)


def test_an_encoders_outputs_are_held_to_the_size_limit():
    encoder = python_model("def load():\n    return lambda x: np.where(x == 7, 1e200, x)")
    result = shardscore.run((ROWS, LABELS), [[7, 1], [1, 1]], encoder=f"python:{encoder}:load")
    assert result.rejected["reason"].to_pylist() == ["too large value in the encoder's output"]


def test_a_column_of_dates_hides_no_drift():
    def rows(spread):
        return np.c_[np.random.default_rng(spread).normal(0, spread, (500, 3)), [20240101] * 500]

    job = {"train": (rows(1) + 0.01, np.arange(500) % 2), "k": 1}
    first = shardscore.run(**job, test=rows(1))
    assert drift(first, **job, test=rows(3))["nearest_distance"]["tripped"]


def test_an_edited_helper_is_imported_again_wherever_the_model_took_it_from():
    helper = python_model("SIGN = 1")
    source = f"def score(x):\n    import {helper}\n    return x * {helper}.SIGN\n"
    model = python_model(source + "def load():\n    return score")
    job = {"test": (ROWS, LABELS), "model_from": f"python:{model}:load", "classes": "0,1"}
    assert shardscore.run(**job).accuracy == 1
    Path(f"{helper}.py").write_text("SIGN = -1")
    assert shardscore.run(**job).accuracy == 0
