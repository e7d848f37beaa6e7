"""The manifest: all that is known of a job once it is submitted. It never changes."""

import msgspec

from shardscore.jobs.spec import JobSpec
from shardscore.storage.schema import Label, Labels, Layout, StoredArray


class Rows(msgspec.Struct, frozen=True):
    """Labelled rows in the store."""

    features: StoredArray
    labels: StoredArray
    """Class indexes."""
    positions: StoredArray | None
    """Each row's position in the input, if some rows were left out."""

    @property
    def count(self) -> int:
        return self.features.shape[0]


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """What a job scores with."""

    layout: Layout
    classes: Labels
    training: Rows | None = None
    """None for weights that came from a file."""
    validation: Rows | None = None
    dropped_rows: int = 0
    weights_path: str | None = None
    """Where the softmax weights are, or will be once they are fitted."""

    @property
    def paths(self) -> list[str]:
        """The shared files that the model needs."""
        sets = [rows for rows in (self.training, self.validation) if rows]
        arrays = [array for rows in sets for array in msgspec.structs.astuple(rows) if array]
        return [array.path for array in arrays] + ([self.weights_path] if self.weights_path else [])


class TestSet(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    rows: int
    shards: int
    attempt: str
    """Names the shards, so that two submitters of one scheduled job cannot mix theirs."""
    hash: str
    labels: Labels | None
    """The distinct labels as the test set spells them. Shards hold indexes into these."""
    truth: list[int]
    """The class of each of those labels. Classes past the model's own are `unseen`."""
    unseen: list[Label]
    id_schema: bytes
    """The Arrow schema of the id columns, in the outputs."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    started: float
    submitted: float
    spec: JobSpec
    model: Model
    test: TestSet

    @property
    def classes(self) -> list[Label]:
        return self.model.classes.values + self.test.unseen
