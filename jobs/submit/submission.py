"""A job that is being submitted, and the reading of its data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from shardscore.errors import InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Model
from shardscore.jobs.spec import JobSpec
from shardscore.jobs.submit.training import store_training
from shardscore.storage.readers import Request, Source, open_source
from shardscore.storage.readers.source import raise_if_ambiguous
from shardscore.storage.schema import Layout


def request_for(spec: JobSpec, role: str, layout_to_match: Layout | None) -> Request:
    """What the options say about reading the training or the test set."""
    height, _, width = (spec.image_size or "").partition("x")
    return Request(
        role=role,
        label=spec.label
        or (layout_to_match.label if layout_to_match and layout_to_match.named else None),
        ids=spec.id,
        features=spec.features,
        slices=spec.slice,
        decimal=spec.decimal,
        encoding=spec.encoding,
        layout_to_match=layout_to_match,
        join=spec.join,
        with_all_ids=role == "train" and spec.holds_out_rows and not spec.group,
        ignore=spec.ignore,
        header=None if spec.header is None else spec.header == "yes",
        accept=spec.accept,
        image_size=(int(height), int(width)) if height else None,
    )


@dataclass
class Submission:
    job: Job
    spec: JobSpec
    data: Mapping[str, Any]
    """The data options as they were given: paths, or objects in memory."""
    context: StepContext
    earlier: Job | None = None
    """The job whose model this one borrows."""
    test_request: Request | None = None
    """How the test set was opened. The plan keeps it, so that it can be read again."""

    @property
    def model_file(self) -> str | None:
        """What `--model-from` names, unless that is a job."""
        return None if self.earlier else self.spec.model_from

    def open(self, role: str, layout_to_match: Layout | None, **changes: Any) -> Source:
        """Open the training or the test set. `changes` are to the fields of its `Request`."""
        request = replace(request_for(self.spec, role, layout_to_match), **changes)
        if role == "test" or self.spec.has_no_test_set:
            self.test_request = request
        return open_source(self.data[role], self.data[f"{role}_labels"], request)

    def test_set(self, layout_to_match: Layout | None, **changes: Any) -> Source | None:
        """The test set, with no doubts left. None if it is not to be looked at yet."""
        if self.data["test"] is None:
            return None
        test = self.open("test", layout_to_match, **changes)
        raise_if_ambiguous(test.doubts)
        return test

    def training_and_test(self, **changes: Any) -> tuple[Model, Source | None]:
        """Store or borrow the training set, and open the test set. Cheap mistakes come first."""
        if self.earlier:
            model = self.borrowed_model()
            return model, self.test_set(model.layout, **changes)
        spec = self.spec
        labelled = not changes.get("labels_optional")
        train = self.training_set(**changes)
        test = None
        if spec.has_no_test_set:
            slices = train.layout.slices[: len(spec.slice)]
            test = replace(train, layout=msgspec.structs.replace(train.layout, slices=slices))
        elif self.data["test"] is not None:
            test = self.open("test", train.layout, **changes)
        doubts = [*train.doubts, *(test.doubts if test else ())]
        return store_training(self.job, train, spec, doubts, labelled=labelled), test

    def training_set(self, **changes: Any) -> Source:
        """The column of `--group` comes as the last of its slices."""
        spec = self.spec
        grouping = (spec.group_column,) if spec.group_column else ()
        wanted = (*spec.slice, *grouping) if spec.has_no_test_set else grouping
        train = self.open("train", None, **changes, slices=(*spec.slice, *grouping))
        wanted += spec.id if spec.has_no_test_set and spec.id != ("none",) else ()
        found = {name.casefold() for name in (*train.layout.ids, *train.layout.slices)}
        for name in wanted:
            if name.casefold() not in found:
                raise InputError(
                    f"{train.name} has no column {name!r}. "
                    "Each of --group, --slice and --id must name a column of a table."
                )
        return train

    def borrowed_model(self) -> Model:
        assert self.earlier
        model = self.earlier.model
        if self.earlier.spec.has_no_test_set:  # Its fitted models each lack a fold.
            model = msgspec.structs.replace(model, fitted=[])
        for path in (*model.paths, *model.fitted):
            self.job.pin(path)
            if path not in model.fitted and not self.job.store.exists(path):
                raise InputError(
                    f"Job {self.earlier.id} has lost {path}. Give its data with --train."
                )
        return model
