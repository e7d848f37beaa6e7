"""Running a model over rows a batch at a time, so that a bad row costs no other row its score."""

import math
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.models.compute.resources import Resources
from shardscore.models.own.batch_size import BatchSize, is_out_of_memory
from shardscore.models.own.forms.base import LoadedModel
from shardscore.models.own.inputs import Feeder, picture_size
from shardscore.models.own.outputs import as_rows, choose_output
from shardscore.models.own.tracebacks import model_error, summary
from shardscore.models.own.usage import ModelSetup

# A failed batch is cut in this many parts. Halving would call the model twice for each row when all
# are bad; this calls it 1.15 times, and still finds one bad row among 4,096 in 32 calls.
_PARTS = 8
# A network's activations can take this many times the memory of its input.
_MEMORY_PER_INPUT_BYTE = 128
_BYTES_PER_TEXT = 2**16
# A user's function need not be safe to call from two threads, and one model fills the cores anyway.
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class Outputs:
    """What a model gave for some rows."""

    parts: list[tuple[slice, Array]] = field(default_factory=list)
    raised: dict[int, str] = field(default_factory=dict)
    """The rows for which it raised an error, with the reason."""
    first_error: Exception | None = None
    seconds_per_row: float = math.inf
    """In the fastest batch."""

    def gathered(self, rows: int, width: int, dtype: str) -> Array:
        """All the parts in one array, with zeros for the rows that raised."""
        values = np.zeros((rows, width), dtype)
        with np.errstate(over="ignore"):
            for part, part_values in self.parts:
                values[part] = part_values
        return values


class BatchRunner:
    def __init__(
        self,
        model: LoadedModel,
        setup: ModelSetup,
        resources: Resources,
        width: int | None = None,
        *,
        with_label: bool,
    ) -> None:
        """`width` is how many values the model must give for a row, once that is known."""
        self._label = model.label_output if with_label else None
        self._model, self._output, self._width = model, setup.output, width
        self._feeder = Feeder(model, setup)
        most_rows = resources.memory_bytes // (_row_bytes(model, setup) * _MEMORY_PER_INPUT_BYTE)
        self._size = BatchSize(most_rows, self._feeder.fixed_rows)

    def run(self, rows: Array, least_batches: int = 1) -> Outputs:
        outputs, most_rows = Outputs(), -(-len(rows) // least_batches)
        with _ONE_AT_A_TIME:
            self._run_in_batches(rows, slice(0, len(rows)), most_rows, outputs)
        return outputs

    def _run_in_batches(self, rows: Array, part: slice, most_rows: int, outputs: Outputs) -> None:
        start = part.start
        while start < part.stop:
            stop = min(start + min(most_rows, self._size.rows), part.stop)
            self._run_or_split(rows, slice(start, stop), outputs)
            start = stop

    def _run_or_split(self, rows: Array, batch: slice, outputs: Outputs) -> None:
        count, started = batch.stop - batch.start, time.perf_counter()
        try:
            outputs.parts.append((batch, self._call(rows[batch])))
        except SystemExit as error:
            raise model_error("The model called sys.exit", error) from error
        except Exception as error:
            if count == 1:
                outputs.raised[batch.start] = _reason(error)
                outputs.first_error = outputs.first_error or error
                return
            out_of_memory = is_out_of_memory(error)
        else:
            seconds = time.perf_counter() - started
            self._size.record(count, seconds)
            outputs.seconds_per_row = min(outputs.seconds_per_row, seconds / count)
            return
        # This is outside the handler because the error holds on to the failed batch's memory.
        step, failures = -(-count // (2 if out_of_memory else _PARTS)), len(outputs.raised)
        self._run_in_batches(rows, batch, step, outputs)
        if out_of_memory and len(outputs.raised) == failures:  # No single row was to blame.
            self._size.shrink(step)

    def _call(self, rows: Array) -> Array:
        batch = self._feeder.feed(rows)
        outputs, names = self._model.run(batch), self._model.class_names
        values = as_rows(choose_output(outputs, self._output), len(batch[0]), names)
        if self._label:
            values = np.hstack([values, as_rows(outputs[self._label], len(values), names)])
        values = values[: len(rows)]
        self._width = self._width or values.shape[1]
        if values.shape[1] != self._width:
            raise InputError(
                f"it gave {values.shape[1]:,} values for a row, and {self._width:,} for others"
            )
        return values


def _reason(error: Exception) -> str:
    verb = "failed:" if isinstance(error, InputError) else "raised"
    return f"the model {verb} {summary(error)}"


def _row_bytes(model: LoadedModel, setup: ModelSetup) -> int:
    """About how much memory one row takes when the model gets it."""
    if setup.rows.text:
        return _BYTES_PER_TEXT
    height, width = picture_size(model) or (0, 0)
    return 4 * max(math.prod(setup.rows.shape), 3 * height * width)
