"""A TensorFlow SavedModel folder, run through its serving signature."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from shardscore.errors import InputError
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.tensorflow_runtime import run_on_device
from shardscore.models.own.forms.base import has_rescaling_layer
from shardscore.models.own.forms.tensorflow_graph import TensorFlowGraph

_DEFAULT_SIGNATURE = "serving_default"


class SavedModel(TensorFlowGraph):
    def __init__(self, folder: Path, resources: Resources) -> None:
        # A signature does not keep the model's variables alive, so the model itself is kept.
        self._model = run_on_device(resources, lambda: tf.saved_model.load(str(folder)))
        signature = _serving_signature(dict(self._model.signatures))
        specs = signature.structured_input_signature[1]

        def call(*tensors: Any) -> dict[str, Any]:
            return dict(signature(**dict(zip(specs, tensors, strict=True))))

        self.rescales = has_rescaling_layer(folder / "saved_model.pb")
        super().__init__(call, specs, resources)


def _serving_signature(signatures: dict[str, Any]) -> Any:
    if _DEFAULT_SIGNATURE in signatures:
        return signatures[_DEFAULT_SIGNATURE]
    if len(signatures) == 1:
        return next(iter(signatures.values()))
    raise InputError(
        f"it has no signature called {_DEFAULT_SIGNATURE!r} (it has "
        f"{', '.join(signatures) or 'none'}). Save it with tf.saved_model.save(signatures=...)."
    )
