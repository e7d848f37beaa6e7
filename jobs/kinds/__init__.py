"""The kinds of model that a job can score with. No other module branches on the kind."""

from typing import cast

from shardscore.errors import NewerFormatError
from shardscore.jobs.encoding.kind import BehindEncoder
from shardscore.jobs.kinds.base import Kind
from shardscore.jobs.kinds.given import Given
from shardscore.jobs.kinds.knn import Knn, Neighbours
from shardscore.jobs.kinds.own import Own
from shardscore.jobs.kinds.softmax import Softmax
from shardscore.jobs.spec import JobSpec

KINDS: dict[str, Kind] = {
    kind.name: kind for kind in (Knn(), Softmax(), Neighbours(), Given(), Own())
}


def kind_of(spec: JobSpec) -> Kind:
    if spec.model not in KINDS:
        raise NewerFormatError(
            f"This shardscore knows no model {spec.model!r}. Upgrade shardscore on this machine."
        )
    kind = KINDS[spec.model]
    return cast(Kind, BehindEncoder(kind)) if spec.encoder else kind
