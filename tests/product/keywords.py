"""Writes shardscore/keywords.pyi from the job spec: `python -m tests.product.keywords`."""

import re
import subprocess
import sys
from typing import Annotated, Literal, get_args, get_origin

from shardscore.jobs.spec import FIELDS, OPTIONS
from tests.harness import ROOT

STUB = ROOT / "shardscore/keywords.pyi"
HEAD = """# Generated from JobSpec by `python -m tests.product.keywords`.
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

Data: TypeAlias = Any

class HasJobId(Protocol):
    @property
    def job_id(self) -> str: ...

class JobOptions(TypedDict, total=False):
"""
ALSO = {
    "FILE": ["Data"],
    "COLUMN": ["int"],
    "CLASS": ["float"],
    "MODEL": ["PathLike[str]", "HasJobId"],
    "JOB": ["HasJobId"],
    "NAMES": ["PathLike[str]", "Sequence[str | int]"],
    "HxW": ["int", "tuple[int, int]"],
    "KEY=VALUE": ["Mapping[str, object]"],
    "header": ["bool"],
    "input_scale": ["str"],
}
"""What `clean_options` takes besides a field's own type, by metavar or by name."""


def spelled(kind):
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelled(parts[0])
    if origin is Literal:
        return [str(kind).removeprefix("typing.")]
    if origin is tuple:
        return [*spelled(parts[0]), f"Sequence[{' | '.join(spelled(parts[0]))}]"]
    return [word for part in parts for word in spelled(part)] if parts else [kind.__name__]


def stub():
    lines = []
    for name, field in FIELDS.items():
        kinds = [*spelled(field.type), *ALSO.get(OPTIONS[name].metavar, ()), *ALSO.get(name, ())]
        kinds = dict.fromkeys(kind for kind in kinds if kind != "NoneType")
        lines += [] if name in ("train", "test") else [f"    {name}: {' | '.join(kinds)} | None\n"]
    return HEAD + "".join(lines)


def words(text):
    """What formatting leaves as it is."""
    return re.findall(r"\w+", text)


if __name__ == "__main__":
    STUB.write_text(stub())
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", STUB], check=True)
