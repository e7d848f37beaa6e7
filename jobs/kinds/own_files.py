"""A model's files in the store: one archive under the hash of its content."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.models.own.reference import Form, copy_name, model_files
from shardscore.storage.arrays import map_array, store_array
from shardscore.storage.schema import StoredArray


def store_files(job: Job, form: Form, path: Path) -> StoredArray:
    """The archive has no names or times of the user's, so equal models are stored once."""
    with tempfile.TemporaryFile() as draft:
        try:
            with zipfile.ZipFile(draft, "w") as archive:
                for name, file in model_files(form, path).items():
                    entry = zipfile.ZipInfo(name)
                    with (
                        open(file, "rb") as source,
                        archive.open(entry, "w", force_zip64=True) as copy,
                    ):
                        shutil.copyfileobj(source, copy)
        except OSError as error:
            raise InputError(f"Cannot copy the model {path}: {error.strerror}.") from None
        content = np.memmap(draft, np.uint8, "r")
        return store_array(job.store, lambda: [content], content.dtype, [len(content)], job.pin)


@contextmanager
def unpacked(job: Job, form: Form, stored: StoredArray) -> Iterator[Path]:
    """The model's path in a private copy, which lasts for as long as loading takes."""
    map_array(job.store, stored)  # This checks its hash.
    with tempfile.TemporaryDirectory(prefix="shardscore-model-") as folder:
        # A zip file is read from its end, so the array's header does no harm.
        with zipfile.ZipFile(job.store.local_file(stored.path)) as archive:
            archive.extractall(folder)
        yield Path(folder, copy_name(form))
