"""A `.keras` file. Safe mode refuses the layers that carry Python code."""

from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from shardscore.errors import InputError
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.tensorflow_runtime import run_on_device
from shardscore.models.own.forms.base import by_name
from shardscore.models.own.forms.tensorflow_graph import TensorFlowGraph
from shardscore.models.own.tracebacks import summary

_OTHER_WAYS = (
    "Save it as a SavedModel with model.export(FOLDER), or load it yourself in a "
    "python:MODULE:NAME model."
)


class KerasModel(TensorFlowGraph):
    def __init__(self, path: Path, resources: Resources) -> None:
        import keras

        if keras.backend.backend() != "tensorflow":
            raise InputError("Keras is set to another backend. Set KERAS_BACKEND=tensorflow.")
        try:
            load = partial(keras.saving.load_model, path, compile=False, safe_mode=True)
            model = run_on_device(resources, load)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"Keras could not read it in safe mode ({summary(error)}). A model with Lambda or "
                f"custom layers needs code that the file may not bring. {_OTHER_WAYS}"
            ) from None
        if not getattr(model, "inputs", None):
            raise InputError(f"it does not record the shape of its input. {_OTHER_WAYS}")
        # A Sequential model has no `input` before it is called, and takes a single tensor.
        structure = getattr(model, "input", model.inputs[0])
        inputs = structure if isinstance(structure, dict) else _named(keras.tree.flatten(structure))
        output_names = getattr(model, "output_names", None)

        def call(*tensors: Any) -> dict[str, Any]:
            if isinstance(structure, dict):
                arguments = dict(zip(inputs, tensors, strict=True))
            else:
                arguments = keras.tree.pack_sequence_as(structure, tensors)
            outputs = model(arguments, training=False)
            if output_names and not isinstance(outputs, dict):
                return dict(zip(output_names, keras.tree.flatten(outputs), strict=True))
            return by_name(outputs)

        specs = {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in inputs.items()}
        self.rescales = _rescales(model, keras.layers.Rescaling)
        super().__init__(call, specs, resources)


def _named(tensors: list[Any]) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in tensors}


def _rescales(layer: Any, rescaling: type) -> bool:
    inner = getattr(layer, "layers", ())
    return isinstance(layer, rescaling) or any(_rescales(one, rescaling) for one in inner)
