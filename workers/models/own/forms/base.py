"""What every form of model looks like once it is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array


class ModelInput(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None
    """The shape of a batch, with None for a size that is free. None if any shape will do."""
    dtype: np.dtype[Any] | None
    """`object` stands for text, and None for a model that takes whatever it is given."""


class LoadedModel:
    inputs: list[ModelInput]
    engine: str
    device = "cpu"
    channels_first = False
    """Where a picture's channels go when the input's shape leaves that open."""
    class_names: Sequence[int | str] = ()
    """The names of the outputs, if the model tells them. Known once it has run."""
    version: str | None = None
    """What a Python model declares, to say that its outputs may be kept between jobs."""

    def run(self, batch: list[Array]) -> dict[str, Array]:
        """Take an array for each input, and return the outputs by name."""
        raise NotImplementedError


def by_name(outputs: Any) -> dict[str, Any]:
    """Name a model's outputs. Those of a tuple are called 0, 1, and so on."""
    if isinstance(outputs, Mapping):
        return {str(name): output for name, output in outputs.items()}
    if isinstance(outputs, tuple):
        return {str(place): output for place, output in enumerate(outputs)}
    return {"0": outputs}
