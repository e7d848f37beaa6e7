"""The name by which annotations refer to a NumPy array of any dtype."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
