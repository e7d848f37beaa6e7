"""The job options as keywords. keywords.pyi gives editors and type checkers their types."""

from typing import Any, TypedDict

from shardscore.jobs.spec import OPTIONS

Data = Any
"""A path, an Arrow table, a DataFrame, a dict of columns, a (features, labels) pair or an array."""

_KEYWORDS = {name: Any for name in OPTIONS if name not in ("train", "test")}
JobOptions = TypedDict("JobOptions", _KEYWORDS, total=False)
