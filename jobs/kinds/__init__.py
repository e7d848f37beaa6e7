"""The kinds of model that a job can score with. No other module branches on the kind."""

from shardscore.errors import NewerFormatError
from shardscore.jobs.kinds.base import Kind
from shardscore.jobs.kinds.knn import Knn
from shardscore.jobs.kinds.softmax import Softmax
from shardscore.jobs.spec import JobSpec

KINDS: dict[str, Kind] = {kind.name: kind for kind in (Knn(), Softmax())}


def kind_of(spec: JobSpec) -> Kind:
    if spec.model not in KINDS:
        raise NewerFormatError(
            f"This shardscore knows no model {spec.model!r}. Upgrade shardscore on this machine."
        )
    return KINDS[spec.model]
