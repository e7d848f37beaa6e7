"""`--model-from` with a user's model."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import shardscore
from shardscore import InputError
from tests.tiny_models import counting_model, noted, onnx_identity, onnx_model, tensor

SCORES = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.3, 0.5]])


def predicted(result):
    return result.predictions["prediction"].to_pylist()


@pytest.mark.parametrize("classes", ["dog,cat,bird", ["dog", "cat", "bird"], "classes.txt"])
def test_outputs_keep_the_names_that_the_user_gave_them(classes):
    Path("classes.txt").write_text("dog\ncat\nbird\n\n")
    result = shardscore.run(
        test=(SCORES, ["dog", "cat", "cat"]),
        model_from=onnx_identity("same.onnx", ["n", 3]),
        classes=classes,
        probabilities=True,
    )
    assert predicted(result) == ["dog", "cat", "bird"]
    assert result.report["classes"] == ["bird", "cat", "dog"]
    np.testing.assert_allclose(result.predictions["probabilities"].to_pylist(), SCORES[:, ::-1])
    assert result.report["own_model"]["scores"] == "probabilities"
    assert result.accuracy == 2 / 3


def test_a_single_output_stands_for_the_second_class_named():
    model, rows = onnx_identity("same.onnx", ["n", 1]), np.array([[-2.0], [3.0]])
    assert predicted(shardscore.run(test=rows, model_from=model)) == [0, 1]
    result = shardscore.run(test=rows, model_from=model, classes="spam,ham")
    assert predicted(result) == ["spam", "ham"]
    assert result.predictions["confidence"].to_pylist() == pytest.approx([0.8807971, 0.9525741])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "a,b"}, "names 2 classes, but .*same.onnx gives 3 scores"),
        ({"classes": "a,b,a"}, "'a' 2 times"),
        ({"classes": "absent.txt"}, "Cannot read classes='absent.txt'"),
        ({"test": np.ones((2, 4))}, "takes rows of shape 3, but these have shape 4"),
        ({"test": np.full((2, 3), np.nan)}, "no usable rows"),
        ({"test": (SCORES, ["x", "y", "z"])}, "outputs with `classes`"),
        ({"model_output": "z"}, "no output 'z'.* It has 'y'"),
        ({"model_from": "absent.keras"}, "no model file"),
        ({"model_from": "broken.onnx"}, "Cannot load .*broken.onnx"),
        ({"model_from": "./notes.txt"}, "not a model that can be run"),
        ({"model_from": "model.joblib"}, "joblib.load"),
        ({"model_from": "python:absent_module:load"}, "no module 'absent_module'"),
        ({"model_from": "python:model.py"}, "python:MODULE:NAME"),
        ({"encoder": "same.onnx"}, "`encoder` makes the features"),
        ({"k": 3}, "`k` is for"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_exists(options, message):
    Path("broken.onnx").write_bytes(b"not a model")
    given = {"test": SCORES, "model_from": onnx_identity("same.onnx", ["n", 3])} | options
    with pytest.raises(InputError, match=message):
        shardscore.run(**given)
    assert shardscore.list_jobs() == []


def test_a_model_is_stored_once_with_its_weights_until_gc_finds_it_unused():
    weights = {"w": np.eye(3, dtype=np.float32)[::-1].copy()}
    outside = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    nodes = [("MatMul", ["x", "w"], "y", {})]
    onnx_model("a.onnx", nodes, [tensor("x", ["n", 3])], ["y"], weights, **outside)
    shutil.copy("a.onnx", "b.onnx")
    first, _ = (shardscore.run(test=SCORES, model_from=name) for name in ("a.onnx", "b.onnx"))
    assert len(os.listdir(".shardscore/arrays")) == 1
    for name in ("a.onnx", "b.onnx", "weights.bin"):
        os.remove(name)
    assert predicted(shardscore.run(test=SCORES, model_from=first, workers=1)) == [2, 1, 0]
    shardscore.gc(timedelta(0))
    assert os.listdir(".shardscore/arrays") == os.listdir(".shardscore/models") == []


def test_a_borrowed_model_takes_its_columns_in_the_order_that_it_first_had():
    model = onnx_identity("same.onnx", ["n", 2])
    first = shardscore.run(test=pa.table({"a": [1.5], "b": [0.5]}), model_from=model)
    assert predicted(shardscore.run(test=pa.table({"b": [0.5], "a": [1.5]}), model_from=first)) == [
        0
    ]


def test_pictures_of_any_size_are_resized_to_the_model():
    for at, (name, colour) in enumerate([("red", (200, 0, 0)), ("blue", (0, 0, 200))]):
        Path("pictures", name).mkdir(parents=True)
        Image.new("RGB", (5 + at, 30), colour).save(f"pictures/{name}/one.png")
    nodes = [("GlobalAveragePool", ["x"], "y", {})]
    model = onnx_model("colour.onnx", nodes, [tensor("x", ["n", 3, 8, 12])], ["y"])
    options = {"classes": "red,green,blue", "input_scale": 1}
    assert shardscore.run(test="pictures", model_from=model, **options).accuracy == 1


def test_rows_that_the_model_cannot_score_are_rejected_with_the_reason():
    model = counting_model("""
        if "poison" in batch:
            raise ValueError("cannot read this")
        return [[len(text), 3.5 if text != "void" else np.nan] for text in batch]
    """)
    texts = ["poison", "one", "void", "three", "poison", "poison"]
    test = pa.table({"text": texts})
    result = shardscore.run(test=test, model_from=model, shard_rows=2, max_rejected=4)
    assert predicted(result) == [1, 0]
    raised = "the model raised ValueError: cannot read this"
    reasons = [raised, "the model returned NaN", raised, raised]
    assert result.rejected.to_pydict() == {"row": [0, 2, 4, 5], "reason": reasons}


def test_each_run_calls_the_name_once_so_that_it_sees_new_weights():
    model = counting_model("return batch")
    for _ in range(2):
        shardscore.run(test=SCORES, model_from=model, shard_rows=1)
        assert noted(model, "loads") == [os.getpid()]


def test_a_stored_job_cannot_make_this_process_import_its_module():
    model = counting_model("return batch")
    module = model.split(":")[1]
    np.save("rows.npy", SCORES)
    first = shardscore.run(test="rows.npy", model_from=model)
    noted(model, "loads")
    with pytest.raises(InputError, match=f"--allow-python {module}"):
        shardscore.run(test="rows.npy", model_from=first)
    with pytest.raises(InputError, match=f"--allow-python {module}"):
        shardscore.get_job("latest").resume()
    assert noted(model, "loads") == []
    job = shardscore.get_job("latest").resume(allow_python=[module])
    assert predicted(job.result()) == [0, 1, 2]
