"""The kinds of model that a job can score with, and what follows from their declarations."""

from collections.abc import Sequence
from itertools import product

from shardscore.errors import InputError, NewerFormatError
from shardscore.jobs.job import NEIGHBOURS, PREDICTIONS
from shardscore.jobs.kinds.base import Kind
from shardscore.jobs.kinds.knn import Knn, Neighbours
from shardscore.jobs.kinds.own import Given, Own
from shardscore.jobs.kinds.softmax import Softmax
from shardscore.jobs.spec import Group, JobSpec, Options, options_in

KINDS: dict[str, Kind] = {
    kind.name: kind for kind in (Knn(), Softmax(), Neighbours(), Given(), Own())
}


def kind_of(spec: JobSpec) -> Kind:
    if spec.model not in KINDS:
        raise NewerFormatError(
            f"This shardscore knows no model {spec.model!r}. Upgrade shardscore on this machine."
        )
    return KINDS[spec.model]


def trained_kinds() -> list[str]:
    """The choices of `--model`."""
    return [name for name, kind in KINDS.items() if Group.TRAINING in kind.groups]


def choose_kind(options: Options) -> Kind:
    """The kind that these options call for. Any `model_from` among them names a file."""
    named = options.get("model")
    origin = options.get("model_from")
    if options.get("prediction") or options.get("scores"):
        needed = Given.name
    elif origin:
        needed = Softmax.name if origin.endswith(".npz") else Own.name
    elif named in (None, Neighbours.name, *trained_kinds()):
        needed = named or Knn.name
    else:
        raise InputError(f"--model cannot be {named!r}. Choose from {', '.join(trained_kinds())}.")
    if named not in (None, needed):
        raise InputError(f"`--model {named}` does not go with the other options. Drop it.")
    return KINDS[needed]


def options_in_use(spec: JobSpec) -> list[str]:
    """Those that bear on a job."""
    return options_in({group for group in kind_of(spec).groups if group.applies(spec)})


def main_output(spec: JobSpec) -> str:
    return PREDICTIONS if Group.GATES in kind_of(spec).groups else NEIGHBOURS


def combinations(spec: JobSpec, names: Sequence[str]) -> list[Options]:
    """Of the values that these options list, each once. The last varies fastest."""
    distinct = (dict.fromkeys(spec.listed(name)) for name in names)
    return [dict(zip(names, one, strict=True)) for one in product(*distinct)]


def variants(spec: JobSpec) -> list[Options]:
    """The settings behind each column of predictions, the main one first."""
    swept = kind_of(spec).swept
    return [dict(reversed(one.items())) for one in combinations(spec, swept[::-1])]


def variant_columns(spec: JobSpec) -> list[str]:
    """The column of each variant's predictions. A sweep's are named as `prediction_k5_uniform`."""
    if len(found := variants(spec)) == 1:
        return ["prediction"]
    return [
        "_".join(["prediction", *(v if isinstance(v, str) else f"{k}{v}" for k, v in one.items())])
        for one in found
    ]
