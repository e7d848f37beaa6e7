"""Any kind of model, placed behind an encoder. Like the kinds, this module is light."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Kind, Loaded, Prepared, RowCost
from shardscore.jobs.kinds.own_record import OwnRecord, describe_model
from shardscore.jobs.plan import Setup

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission


class BehindEncoder:
    """Acts as the kind that it wraps, which sees only features."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def submit(self, submission: "Submission") -> Prepared:
        from shardscore.jobs.encoding.submission import submit_with_encoder

        return submit_with_encoder(self._kind, submission)

    def row_cost(self, setup: Setup) -> RowCost:
        encoding = OwnRecord.of(setup.model).row_cost()
        scoring = self._kind.row_cost(setup)
        return RowCost(encoding.seconds + scoring.seconds, encoding.outputs + scoring.outputs)

    def encode(self, job: Job, shard: int, context: StepContext) -> None:
        from shardscore.jobs.stages.encoding import encode_shard

        encode_shard(job, shard, context)

    def prepare(self, job: Job, setup: Setup, context: StepContext) -> Setup:
        from shardscore.jobs.stages.encoding import with_features

        if not setup.spec.model_from:  # A borrowed training set has its features already.
            setup = self._kind.complete(job, replace(setup, model=with_features(job, context)))
        return self._kind.prepare(job, setup, context)

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.jobs.stages.encoder import EncodingPredictor
        from shardscore.jobs.user_model import OwnModel

        own = OwnModel(job, OwnRecord.of(job.model), context)
        loaded = self._kind.load(job, context)
        return loaded._replace(predictor=EncodingPredictor(own, loaded.predictor))

    def report(self, job: Job) -> dict[str, Any]:
        return self._kind.report(job) | {"encoder": OwnRecord.of(job.model).report()}

    def describe(self, report: dict[str, Any]) -> list[str]:
        name, *notes = describe_model(report["encoder"])
        features = f"{report['encoder']['outputs']:,} features from {name}"
        return [*self._kind.describe(report), features, *notes]
