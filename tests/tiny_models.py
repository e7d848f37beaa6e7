"""Tiny models in each form, made on the spot."""

import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def python_model(source):
    """Write a module of a new name into the current folder, and return the name."""
    name = f"model_{uuid.uuid4().hex}"
    Path(f"{name}.py").write_text("import numpy as np\n" + textwrap.dedent(source))
    assert name not in sys.modules
    return name


def tensor(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def onnx_model(path, nodes, inputs, outputs, weights=None, **save_options):
    """`nodes` are (operator, inputs, output, attributes), and `outputs` are names."""
    made = [helper.make_node(op, given, [out], **options) for op, given, out, options in nodes]
    constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(made, "tiny", inputs, results, constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **save_options)
    return str(path)


def onnx_identity(path, shape, element=TensorProto.FLOAT):
    """A model whose output is its input, as floats."""
    nodes = [("Cast", ["x"], "y", {"to": TensorProto.FLOAT})]
    return onnx_model(path, nodes, [tensor("x", shape, element)], ["y"])


def keras_cnn(side=8, classes=3):
    """Untrained, with weights large enough for its classes to differ."""
    import tensorflow as tf

    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((side, side, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(classes, activation="softmax"),
        ]
    )
    random = np.random.default_rng(0)
    weights = [random.normal(size=array.shape) / 2 for array in model.get_weights()]
    model.set_weights([array - array.mean(axis=0) for array in weights])
    return model


def onnx_export(path, cnn):
    """The same network as `keras_cnn`, with its channels first."""
    kernel, bias, dense, dense_bias = cnn.get_weights()
    nodes = [
        ("Conv", ["pictures", "kernel", "bias"], "convolved", {}),
        ("Relu", ["convolved"], "active", {}),
        ("Transpose", ["active"], "channels_last", {"perm": [0, 2, 3, 1]}),
        ("Flatten", ["channels_last"], "flat", {}),
        ("Gemm", ["flat", "dense", "dense_bias"], "logits", {}),
    ]
    weights = {"kernel": kernel.transpose(3, 2, 0, 1), "bias": bias}
    weights |= {"dense": dense, "dense_bias": dense_bias}
    inputs = [tensor("pictures", ["rows", 1, *cnn.input_shape[1:3]])]
    return onnx_model(path, nodes, inputs, ["logits"], weights)


def counting_model(body, version=None):
    """A Python model that notes each load and batch in a file, whatever process it runs in."""
    name = python_model(
        f"import os\nversion = {version!r}\n"
        "def note(what, count):\n"
        "    with open(f'{__name__}.{what}', 'a') as file:\n"
        "        print(count, file=file)\n"
        "def load():\n"
        "    note('loads', os.getpid())\n"
        "    return score\n"
        "def score(batch):\n"
        "    note('rows', len(batch))\n" + textwrap.indent(textwrap.dedent(body), "    ")
    )
    return f"python:{name}:load"


def noted(reference, what):
    """Take the notes that a `counting_model` has made since this was last called."""
    file = Path(f"{reference.split(':')[1]}.{what}")
    counts = list(map(int, file.read_text().split())) if file.exists() else []
    file.unlink(missing_ok=True)
    return counts
