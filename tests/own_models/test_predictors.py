"""A user's model in each form, from rows to scores or features, without a job around it."""

import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

from shardscore import InputError
from shardscore.jobs.kinds.own_classes import read_trial
from shardscore.jobs.plan import ClassHints, OwnRecord
from shardscore.jobs.spec import JobSpec
from shardscore.models.compute.resources import Resources
from shardscore.models.own.batches import BatchSize
from shardscore.models.own.forms import load_model
from shardscore.models.own.reference import form_of
from shardscore.models.own.trial import TRIAL_ROWS, OwnClassifier, TriedModel, try_model
from shardscore.models.own.usage import ModelSetup, RowFormat
from shardscore.storage.schema import Labels
from tests import tiny_models
from tests.tiny_models import onnx_identity, onnx_model, python_model, tensor

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(256, size=(5, 4, 6), dtype=np.uint8)
COLOUR = RANDOM.integers(256, size=(5, 4, 6, 3), dtype=np.uint8)


def load(reference, allowed=None):
    allowed = reference.split(":")[1:2] if allowed is None else allowed
    return load_model(form_of(reference), reference, reference, Resources(), allowed)


def tried(reference, rows, *, columns=(), classifies=False, **options):
    model, flat = load(reference), rows.reshape(len(rows), -1)
    format = RowFormat(shape=list(rows.shape[1:]), columns=columns, text=rows.dtype == object)
    setup = ModelSetup(rows=format, **options)
    trial, _ = try_model(
        model, reference, setup, flat[:TRIAL_ROWS], Resources(), classifies=classifies
    )
    ready = TriedModel(model, reference, trial, flat[[trial.good_row]], Resources())
    ready.loaded = model
    return ready


def encode(reference, rows, **options):
    return tried(reference, rows, **options).features(rows.reshape(len(rows), -1))


def classify(reference, rows, **options):
    model = tried(reference, rows, classifies=True, **options)
    outputs, _ = model.outputs(rows.reshape(len(rows), -1)[:TRIAL_ROWS])
    record = OwnRecord(name=reference, form=form_of(reference), trial=model.trial)
    spec, hints = JobSpec(model_scores=options.get("scores")), ClassHints([], Labels("int64", []))
    classifier = OwnClassifier(model, read_trial(model.loaded, outputs, record, spec, hints)[1])
    prediction = classifier.predict(rows.reshape(len(rows), -1), np.arange(len(rows)))
    scores = prediction.scores
    return scores.block(slice(None)), scores.are_probabilities, prediction.rejected


def function(*lines):
    """A Python model whose function has these lines. Its module lists the batches' sizes."""
    body = "".join(f"    {line}\n" for line in ("sizes.append(len(batch))", *lines))
    source = f"sizes = []\ndef score(batch):\n{body}def load():\n    return score\n"
    return f"python:{python_model(source)}:load"


def module_of(reference):
    return sys.modules[reference.split(":")[1]]


def test_every_form_of_one_network_gives_its_own_predictions():
    cnn = tiny_models.keras_cnn()
    pictures = RANDOM.integers(256, size=(100, 8, 8), dtype=np.uint8)
    expected = cnn.predict(pictures[..., None] / 255, verbose=0)
    cnn.save("cnn.keras")
    cnn.export("saved", verbose=False)
    for reference in ("cnn.keras", "saved"):
        scores, are_probabilities, _ = classify(reference, pictures, scale=1 / 255)
        assert are_probabilities
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    export = tiny_models.onnx_export("cnn.onnx", cnn)
    logits, are_probabilities, _ = classify(export, pictures, scale=1 / 255)
    assert not are_probabilities
    assert logits.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()


def test_keras_inputs_and_outputs_go_by_their_names():
    import tensorflow as tf

    layers = tf.keras.layers
    b, a = layers.Input((1,), name="b"), layers.Input((1,), name="a")
    outputs = [layers.Subtract(name="gap")([a, b]), layers.Add(name="sum")([a, b])]
    rows, columns = np.array([[5.0, 2.0]]), [("a", 1), ("b", 1)]
    for inputs in ([b, a], {"b": b, "a": a}):
        tf.keras.Model(inputs, outputs).save("two.keras")
        assert encode("two.keras", rows, columns=columns, output="gap")[0].tolist() == [[3]]
    with pytest.raises(InputError, match=r"'gap', 'sum'\. Choose one with --model-output"):
        encode("two.keras", rows, columns=columns)


def test_a_keras_file_cannot_bring_code():
    import tensorflow as tf

    layers = tf.keras.layers
    tf.keras.Sequential([layers.Input((2,)), layers.Lambda(lambda x: x * 2)]).save("code.keras")
    with pytest.raises(InputError, match=r"Cannot load code.keras: .* safe mode"):
        load("code.keras")


@pytest.mark.parametrize(
    ("rows", "shape", "expected"),
    [
        (GREY, ["n", 24], GREY),
        (GREY, ["n", 4, 6], GREY),
        (GREY, ["n", 1, 4, 6], GREY),
        (GREY, ["n", 4, 6, 3], np.stack([GREY] * 3, axis=3)),
        (GREY.reshape(5, 24), ["n", 3, 4, 6], np.stack([GREY] * 3, axis=1)),
        (GREY.reshape(5, 24), ["n", "steps", 6], GREY),
        (GREY, [2, 4, 6, 1], GREY),
        (GREY, [64, 24], GREY),
        (GREY[:, 0, :1], ["n"], GREY[:, 0, 0]),
        (COLOUR, ["n", 3, "h", "w"], COLOUR.transpose(0, 3, 1, 2)),
        (COLOUR, ["n", "c", "h", "w"], COLOUR.transpose(0, 3, 1, 2)),
        (COLOUR, ["n", "h", "w", 3], COLOUR),
        (COLOUR.transpose(0, 3, 1, 2), ["n", 4, 6, 3], COLOUR),
        (np.concatenate([COLOUR, GREY[..., None]], axis=3), ["n", 4, 6, 3], COLOUR),
        (COLOUR, ["n", 4, 6], [Image.fromarray(picture).convert("L") for picture in COLOUR]),
        (
            COLOUR,
            ["n", 7, 9, 3],
            [Image.fromarray(p).resize((9, 7), Image.BILINEAR) for p in COLOUR],
        ),
    ],
)
def test_a_model_gets_rows_in_its_own_shape(rows, shape, expected):
    features, _ = encode(onnx_identity("same.onnx", shape), rows)
    assert features.tolist() == np.reshape(expected, (len(rows), -1)).tolist()


@pytest.mark.parametrize("shape", [["n", 25], ["n", 6, 4], ["n", 4, 6, 2], ["n"]])
def test_rows_that_cannot_fit_are_refused_with_both_shapes(shape):
    with pytest.raises(InputError, match=r"same.onnx: it takes rows of shape .* have shape 4x6"):
        encode(onnx_identity("same.onnx", shape), GREY)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_mean_and_deviation_apply_to_each_channel(axes):
    options = {"scale": 1 / 255, "mean": [0.1, 0.2, 0.3], "std": [0.5, 1.0, 2.0]}
    expected = ((COLOUR / 255 - options["mean"]) / options["std"]).transpose(axes)
    model = onnx_identity("same.onnx", ["n", *expected.shape[1:]])
    np.testing.assert_allclose(
        encode(model, COLOUR, **options)[0], expected.reshape(5, -1), 0, 1e-6
    )
    with pytest.raises(InputError, match="--input-mean has 2 values"):
        encode(model, COLOUR, mean=[0.1, 0.2])


def test_a_row_that_the_inputs_type_cannot_hold_is_rejected():
    model = onnx_identity("bytes.onnx", ["n", 1], TensorProto.UINT8)
    features, rejected = encode(model, np.array([[1], [0.5], [256], [255]]))
    assert features[[0, 3], 0].tolist() == [1, 255]
    assert list(rejected) == [1, 2]
    assert "uint8" in rejected[1]


def test_a_converted_pipeline_takes_its_columns_by_name_and_gives_a_zipmap():
    nodes = [
        ("Cast", ["count"], "number", {"to": TensorProto.FLOAT}),
        ("Concat", ["petal_size", "number"], "both", {"axis": 1}),
        ("ArgMax", ["both"], "label", {"axis": 1}),
        ("ZipMap", ["both"], "scores", {"domain": "ai.onnx.ml", "classlabels_strings": ["p", "q"]}),
    ]
    inputs = [tensor("petal_size", ["n", 1]), tensor("count", ["n", 1], TensorProto.INT64)]
    model = onnx_model("pipeline.onnx", nodes, inputs, ["label", "scores"])
    rows, columns = np.array([[3, 9, 0.5]]), [("count", 1), ("unused", 1), ("petal size", 1)]
    assert classify(model, rows, columns=columns)[0].tolist() == [[0.5, 3]]
    assert tried(model, rows, columns=columns).loaded.class_names == ["p", "q"]
    with pytest.raises(InputError, match="none for 'count'"):
        classify(model, rows[:, 1:], columns=columns[1:])


@pytest.mark.parametrize("shape", [["n"], ["n", 1]])
def test_text_reaches_a_text_input_and_no_other(shape):
    texts, model = np.array([["1.5"], ["two"], ["3"]], object), "text.onnx"
    features, rejected = encode(onnx_identity(model, shape, TensorProto.STRING), texts)
    assert (features[[0, 2], 0].tolist(), list(rejected)) == ([1.5, 3], [1])
    with pytest.raises(InputError, match="takes text, but the rows are numbers"):
        encode(model, GREY)
    with pytest.raises(InputError, match="with its tokenizer"):
        encode(onnx_identity("numbers.onnx", shape), texts)


def test_a_function_gets_text_as_a_list_and_pictures_as_they_are():
    lengths = function("assert type(batch) is list", "return [[len(text)] for text in batch]")
    assert encode(lengths, np.array([["a"], ["ééé"]], object))[0].tolist() == [[1], [3]]
    pixels = function("assert (batch.dtype, batch.ndim) == (np.uint8, 4)", "return batch")
    assert encode(pixels, COLOUR)[0].tolist() == COLOUR.reshape(5, -1).tolist()


def test_a_function_that_takes_only_flat_rows_gets_them_and_its_sums_do_not_wrap():
    features, _ = encode(function("assert batch.ndim == 2", "return batch * batch"), GREY)
    assert features.tolist() == (GREY.reshape(5, -1).astype(int) ** 2).tolist()


@pytest.mark.parametrize(
    ("outputs", "options", "expected", "probabilities"),
    [
        ([[0.25, 0.75]], {}, [[0.25, 0.75]], True),
        ([[0.25, 0.75]], {"scores": "logits"}, [[0.25, 0.75]], False),
        ([[0.25, 0.75], [0.5, 1.5]], {}, [[0.25, 0.75], [0.5, 1.5]], False),
        ([[0.25], [1.0]], {}, [[0.75, 0.25], [0, 1]], True),
        ([[0.25], [-3.0]], {}, [[0, 0.25], [0, -3]], False),
        ([[-np.inf, 0.0]], {}, [[-1e30, 0]], False),
    ],
)
def test_outputs_are_read_as_logits_or_probabilities(outputs, options, expected, probabilities):
    scores, *rest = classify(function("return batch"), np.array(outputs), **options)
    assert (scores.tolist(), *rest) == (expected, probabilities, {})


def test_later_rows_are_held_to_the_trial():
    rows = np.array([[0.5]] * TRIAL_ROWS + [[7.0], [np.nan], [np.inf]])
    _, probabilities, rejected = classify(function("return batch"), rows)
    assert probabilities
    assert "--model-scores logits" in rejected.pop(TRIAL_ROWS)
    assert list(rejected.values()) == ["the model returned NaN", "the model returned infinity"]


def test_only_the_rows_that_raise_are_rejected_even_if_the_model_changes_its_batch():
    model = function("batch += 1", "if (batch % 300 == 1).any(): raise KeyError(7)", "return batch")
    features, rejected = encode(model, np.arange(1000.0)[:, None])
    assert rejected == dict.fromkeys([0, 300, 600, 900], "the model raised KeyError: 7")
    assert features[:, 0].tolist() == [0 if row in rejected else row + 1 for row in range(1000)]


def test_rows_that_all_raise_cost_little_more_than_a_call_each():
    model = function("assert (batch < 3000).all()", "return batch")
    encoder = tried(model, np.zeros((1, 1)))
    encoder.features(np.zeros((3000, 1)))
    module_of(model).sizes.clear()
    assert len(encoder.features(np.full((3000, 1), 3000))[1]) == 3000
    assert len(module_of(model).sizes) < 3000 * 1.6


def test_a_model_that_breaks_is_not_blamed_on_the_rows():
    model = function("if len(sizes) > 4: raise OSError('the disk is gone')", "return batch")
    with pytest.raises(InputError, match=r"(?s)Traceback.*in score.*OSError: the disk is gone"):
        encode(model, np.zeros((100, 1)))


@pytest.mark.parametrize("error", ["MemoryError()", "RuntimeError('CUDA out of memory.')"])
def test_batches_shrink_after_running_out_of_memory(error):
    model, rows = function(f"if len(batch) > 5: raise {error}", "return batch"), np.ones((500, 1))
    features, rejected = encode(model, rows)
    assert (features.tolist(), rejected) == (rows.tolist(), {})
    assert (
        sum(size > 5 for size in module_of(model).sizes) <= 6
    )  # Two in each trial, and two later.


def test_one_row_that_runs_out_of_memory_does_not_shrink_the_batches():
    model = function("if (batch == 40).any(): raise MemoryError", "return batch")
    assert list(encode(model, np.arange(2000.0)[:, None])[1]) == [40]
    assert max(module_of(model).sizes[-3:]) >= 16


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        (lambda rows: 0.01 + rows * 1e-6, 4096),
        (lambda rows: 0.001 + rows * (1e-5 if rows <= 256 else 3e-5), 256),
        (lambda rows: 1 + rows * 0.05, 32),
    ],
)
def test_the_batch_size_ends_at_the_fastest_that_is_allowed(seconds, best):
    size = BatchSize(most_rows=5000)
    for _ in range(100):
        size.record(size.rows, seconds(size.rows))
    assert size.rows == best


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return 1 / 0", r"(?s)each of the 5 rows.*Traceback.*in score.*ZeroDivisionError"),
        ("return batch * np.nan", "NaN or infinity for each of the 5 rows"),
        ("return batch.sum()", r"output of shape \(\) for 1 rows"),
        ("return ['cat'] * len(batch)", "predict_proba"),
    ],
)
def test_the_trial_fails_with_the_cause(line, message):
    with pytest.raises(InputError, match=message):
        classify(function(line), GREY)


def test_a_module_is_imported_only_if_it_is_allowed():
    module = python_model("open('imported', 'w').close()")
    with pytest.raises(InputError, match=f"--allow-python {module}"):
        load(f"python:{module}:load", allowed=["another", module[:-1]])
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["helper", "ready", "other.helper", "__class__", "missing"])
def test_the_name_cannot_reach_into_another_module(name):
    other = python_model("def helper():\n    open('called', 'w').close()")
    module = python_model(f"""
        import functools, {other} as other
        from {other} import helper
        ready = functools.partial(helper)
    """)
    with pytest.raises(InputError, match=name):
        load(f"python:{module}:{name}")
    assert not Path("called").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import not_installed", r"(?s)Traceback.*No module named 'not_installed'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("def load():\n    return {}", "must return a function"),
    ],
)
def test_a_module_that_cannot_be_loaded_says_why(source, message):
    with pytest.raises(InputError, match=message):
        load(f"python:{python_model(source)}:load")


@pytest.mark.parametrize("name", ["model.joblib", "model.pkl", "model.pt"])
def test_a_pickle_is_refused_with_the_lines_that_load_it(name):
    with pytest.raises(InputError, match="python:my_model:load") as refusal:
        form_of(name)
    lines = str(refusal.value).split(":\n\n", 1)[1].rsplit("\n\n", 1)[0]
    assert len(lines.splitlines()) == 5
    assert name in compile(lines, "my_model.py", "exec").co_consts[2].co_consts
