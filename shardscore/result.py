"""The result of a job that has succeeded."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from shardscore.errors import InputError, JobInputError
from shardscore.jobs.job import NEIGHBOURS, PREDICTIONS, REJECTED, Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.reports.schema import Report, report_of
from shardscore.jobs.reports.summary import Summary, summarise
from shardscore.wording import naming_keywords

if TYPE_CHECKING:
    import pyarrow as pa


class Result:
    """Tables are read, and the page is drawn, only when they are asked for."""

    def __init__(self, job: Job) -> None:
        self._job, self.job_id = job, job.id
        self.report: Report = report_of(job)
        """The content of report.json."""

    @property
    def accuracy(self) -> float | None:
        """The share of the scored, labelled rows that are right; None if there are none."""
        return self.report["accuracy"]

    @property
    def passed(self) -> bool:
        """False if a quality gate failed, or if the classes of the scores are in doubt."""
        gate = self.report["gate"]
        return (gate is None or gate["passed"]) and not self.report.get("doubt")

    def raise_if_in_doubt(self) -> None:
        if doubt := self.report.get("doubt"):
            error = JobInputError(f"Job {self.job_id} is in doubt. {doubt['message']}")
            error.result = self
            raise error

    @property
    def folder(self) -> str:
        """Where the outputs are in the store."""
        return f"{self._job.store.location}/{self._job.folder}"

    @cached_property
    def predictions(self) -> "pa.Table":
        return self._table(PREDICTIONS)

    @cached_property
    def neighbours(self) -> "pa.Table":
        """The output of a job that only searched for neighbours."""
        return self._table(NEIGHBOURS)

    @cached_property
    def rejected(self) -> "pa.Table":
        return self._table(REJECTED)

    def _table(self, name: str) -> "pa.Table":
        import pyarrow.parquet as pq

        if name not in (main := kind_of(self._job.spec).output, REJECTED):
            raise InputError(f"Job {self.job_id} has no {name}. Use `.{Path(main).stem}`.")
        with pq.ParquetFile(self._job.output(name)) as file:
            return file.read()

    def html(self) -> str:
        """The content of report.html, which is also left in the job's folder."""
        from shardscore.jobs.reports.page import stored_page

        return stored_page(self._job, self.report)

    @naming_keywords
    def save(
        self, folder: str | os.PathLike[str], *, csv: bool = False, tensorboard: bool = False
    ) -> Path:
        """Put the outputs in a folder; on request also a CSV file and TensorBoard logs."""
        from shardscore.jobs.reports.export import export

        return export(self._job, self.report, folder, csv=csv, tensorboard=tensorboard)

    @property
    def summary(self) -> Summary:
        return summarise(self.report)

    def __repr__(self) -> str:
        return self.summary.text()

    def _repr_html_(self) -> str:
        return self.summary.html()
