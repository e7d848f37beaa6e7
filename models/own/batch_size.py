"""How many rows a model gets at once."""

import re

_FIRST_ROWS = 16
_MOST_ROWS = 2**14
_NOISE = 0.03  # A larger batch has to gain more than this share to count as faster.
_LONGEST_SECONDS = 2.0
_LEAST_SECONDS_AT_A_SIZE = 0.01
# PyTorch and ONNX Runtime raise the same type for this as for any other failure.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|failed to allocate|can't allocate memory|bad_alloc|OOM when allocating"
    r"|RESOURCE_EXHAUSTED",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


class BatchSize:
    """Doubles the size while that is faster, and then keeps the fastest that it has seen.

    Small batches pay a model's cost for each call too often, and large ones fall out of the
    processor's caches. Where the best size lies depends on the model and on the machine.
    """

    def __init__(self, most_rows: int, fixed_rows: int | None = None) -> None:
        self._most = max(1, min(most_rows, _MOST_ROWS))
        self.rows = fixed_rows or min(_FIRST_ROWS, self._most)
        self._searching = fixed_rows is None
        self._seconds: list[float] = []
        self._rows_per_second: dict[int, float] = {}

    def record(self, rows: int, seconds: float) -> None:
        """Learn from a batch that went well."""
        if not self._searching or rows != self.rows:
            return
        self._seconds.append(seconds)
        # The first batch of a size also pays for tracing and allocation, and short times are noisy.
        if len(self._seconds) < 2 or sum(self._seconds) < _LEAST_SECONDS_AT_A_SIZE:
            return
        self._rows_per_second[rows] = rows / max(min(self._seconds), 1e-9)
        self._seconds.clear()
        good_speed = max(self._rows_per_second.values()) * (1 - _NOISE)
        fastest = min(size for size, speed in self._rows_per_second.items() if speed >= good_speed)
        if rows >= 4 * fastest or 2 * rows > self._most or seconds > _LONGEST_SECONDS:
            self.rows, self._searching = fastest, False
        else:
            self.rows *= 2

    def shrink(self, rows: int) -> None:
        """Stay at or below a size that fitted, after a larger one ran out of memory."""
        self.rows, self._searching = min(self.rows, rows), False
