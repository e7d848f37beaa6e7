"""What a kind of model has to say for itself. Only `name` and `load` have no default.

A kind's module must be light: it imports NumPy, Numba or TensorFlow only inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.context import StepContext as StepContext
from shardscore.jobs.job import PREDICTIONS, Job
from shardscore.jobs.plan import Model, Setup
from shardscore.jobs.spec import JobSpec

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.models.prediction import Predictor
    from shardscore.storage.readers import Batch, Source


class LostFitError(DamagedFileError):
    """A fitted file is missing or damaged. The runner removes it, so that it is made again."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is damaged.")
        self.path = path


class Loaded(NamedTuple):
    predictor: "Predictor"
    engine: str = "numba"
    device: str = "cpu"


class RowCost(NamedTuple):
    """What one row costs, from which shards are sized."""

    seconds: float = 1e-6
    """Roughly, on one core."""
    outputs: int = 1
    """The numbers that are held for it while it is scored."""


class Prepared(NamedTuple):
    """What a kind has made of a submission."""

    model: Model
    test: "Source | None"
    """None only where a submission is checked without its test set."""
    needs_preparing: bool = False
    shards_to_encode: int = 0


class Trial(NamedTuple):
    """A predictor to be judged, and the job options behind each of its variants."""

    settings: list[dict[str, Any]]
    predictor: "Predictor"


class Kind(ABC):
    name: str
    options: tuple[str, ...] = ()
    """The job options that it takes and some other kind does not."""
    default_scaling = "none"
    trains = True
    """Whether it learns from `--train`, and so is a choice of `--model`."""
    purpose = ""
    """If not, how a user asks for it, for the message about an option that only it takes."""
    takes_folds = False
    """Whether it can predict out of fold, and has `trials`."""
    needs_labels = True
    reads_features = True
    """False if its input is predictions that already exist."""
    output = PREDICTIONS
    command = "run"
    argument: str | None = None
    """The command that makes its jobs, and the option that this takes as its argument."""

    def claims(self, options: Mapping[str, Any]) -> bool:
        """Whether these options call for this kind, although `--model` does not name it."""
        return False

    def needs_test_set(self, spec: JobSpec) -> bool:
        """If not, and there is none, the training set is scored."""
        return not spec.folds

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        """Those of its options that the others make idle, each with what it is for."""
        return {}

    def fixed_options(self) -> tuple[str, ...]:
        """Those of its options that a later job cannot change when it borrows the model."""
        return self.options

    def submit(self, submission: "Submission") -> Prepared:
        """Store what the model needs, and open the test set."""
        spec = submission.spec
        if (spec.folds or spec.tune) and not self.takes_folds:
            raise InputError(f"--folds and --tune cannot be used with {self.name}. Drop them.")
        model, test = submission.training_and_test(labels_optional=not self.needs_labels)
        return Prepared(self.complete(submission.job, Setup(spec, model)).model, test, spec.tune)

    def complete(self, job: Job, setup: Setup) -> Setup:
        """Check the options against the stored training set, and name the files to be fitted."""
        return setup

    def row_cost(self, setup: Setup) -> RowCost:
        return RowCost()

    def model_input(self, batch: "Batch", setup: Setup) -> "Batch":
        """A batch of the test set, with the features that the predictor is to get."""
        return batch

    def encode(self, job: Job, shard: int, context: StepContext) -> None:
        """Do an `encode` step, and write its product."""
        raise NotImplementedError

    def prepare(self, job: Job, setup: Setup, context: StepContext) -> Setup:
        """Do the `prepare` step, and return the setup to score with."""
        if not setup.spec.tune:
            return setup
        from shardscore.jobs.tuning import tune

        return self.complete(job, tune(job, setup, self.trials(job, setup, context), context))

    def trials(self, job: Job, setup: Setup, context: StepContext) -> Iterable[Trial]:
        """Out-of-fold predictors for all the settings that `--tune` chooses among."""
        raise NotImplementedError

    def fit(self, job: Job, index: int, context: StepContext) -> None:
        """Do a `fit` step: write the file `job.model.fitted[index]`."""
        raise NotImplementedError

    @abstractmethod
    def load(self, job: Job, context: StepContext) -> Loaded:
        """The predictor. This is called for each shard, so keep what is costly in `context.cached`."""

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        """The settings behind each column of predictions, the main one first."""
        return [{}]

    def report(self, job: Job) -> dict[str, Any]:
        """Entries to add to report.json."""
        if not job.spec.holds_out_rows:
            return {}
        from shardscore.jobs.judging.findings import duplicates, fold_findings

        return {"duplicates": duplicates(job)} | (
            fold_findings(job) if job.spec.has_no_test_set else {}
        )

    def describe(self, report: dict[str, Any]) -> list[str]:
        """A few phrases that name the model in a summary."""
        return [self.name]

    def exports(self, job: Job) -> dict[str, Callable[[Any], object]]:
        """Further files for `--out`: each name, with a function that writes to a binary file."""
        return {}
