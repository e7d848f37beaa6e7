"""How a job uses a model. The job stores these records, so that every worker does the same."""

from typing import Literal

import msgspec


class RowFormat(msgspec.Struct, frozen=True, kw_only=True):
    """What the flat rows of a batch stand for."""

    shape: list[int]
    """The shape of one row: a picture's, or just the number of values."""
    columns: list[tuple[str, int]] = []
    """The columns in order, each with the number of values in one of its cells."""
    text: bool = False


class ModelSetup(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for. The model gets `(value * scale - mean) / std`."""

    rows: RowFormat
    scale: float | None = None
    mean: list[float] = []
    std: list[float] = []
    output: str | None = None
    scores: Literal["logits", "probabilities"] | None = None
    """None leaves it to the trial."""


class TrialResult(msgspec.Struct, frozen=True, kw_only=True):
    """What one small batch showed about a model. It holds for the whole job."""

    setup: ModelSetup
    """The setup that worked."""
    width: int
    """How many values the model gives for a row."""
    dtype: str
    """The float type that holds them."""
    are_probabilities: bool
    class_names: list[int | str] = []
    version: str | None = None
    seconds_per_row: float = 0.0
    good_row: int = 0
    """The place in the batch of a row that the model can score."""

    @property
    def classes(self) -> int:
        """A single output stands for the second of two classes."""
        return max(2, self.width)
