"""What Keras files and SavedModels share: both run as a TensorFlow graph."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.tensorflow_runtime import on_device
from shardscore.models.own.forms.base import LoadedModel, ModelInput


class TensorFlowGraph(LoadedModel):
    engine = "tensorflow"

    def __init__(
        self, call: Callable[..., dict[str, Any]], specs: dict[str, Any], resources: Resources
    ) -> None:
        """`call` takes one tensor for each of the named `specs`, in their order."""
        # A copy, so that the model stays on the device that holds its weights.
        self._resources, self.device = replace(resources), resources.device
        self._graph = tf.function(call, input_signature=list(specs.values()), autograph=False)
        self.inputs = [_model_input(name, spec) for name, spec in specs.items()]

    def run(self, batch: list[Array]) -> dict[str, Array]:
        try:
            with on_device(self._resources):
                outputs = self._graph(*batch)
                return {name: _to_numpy(output) for name, output in outputs.items()}
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError(error.message) from error


def _model_input(name: str, spec: Any) -> ModelInput:
    shape = None if spec.shape.rank is None else tuple(spec.shape.as_list())
    return ModelInput(name, shape, np.dtype(spec.dtype.as_numpy_dtype))


def _to_numpy(tensor: Any) -> Array:
    if tensor.dtype == tf.bfloat16:  # NumPy does not count it among its floats.
        tensor = tf.cast(tensor, tf.float32)
    return np.asarray(tensor)
