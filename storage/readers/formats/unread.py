"""Formats that are not read, each with the line that converts it."""

import re

from shardscore.errors import InputError
from shardscore.storage.readers.files import ZIP_MAGIC, InputFile

_TORCH = (
    "a PyTorch file, which holds pickles",
    "numpy.save('data.npy', torch.load({name!r}).numpy())",
)
_FORMATS = [
    (rb"(?s)" + ZIP_MAGIC + rb".{26}[^/]*/data\.pkl", *_TORCH),
    (rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", *_TORCH),
    (
        rb"\x80[\x02-\x05]",
        "a pickle, which can run code",
        "pandas.DataFrame(pandas.read_pickle({name!r})).to_parquet('data.parquet')",
    ),
    (
        rb"MATLAB 7\.3",
        "a MATLAB file",
        "f = h5py.File({name!r}); numpy.savez('data.npz', x=f['X'][:].T, y=f['y'][:].T)",
    ),
    (
        rb"MATLAB \d",
        "a MATLAB file",
        "m = scipy.io.loadmat({name!r}); numpy.savez('data.npz', x=m['X'], y=m['y'])",
    ),
    (
        rb"(?i)(?:\xef\xbb\xbf)?(?:\s*+%[^\n]*+)*+\s*+@relation\s",
        "an ARFF file",
        "pandas.DataFrame(scipy.io.arff.loadarff({name!r})[0]).to_parquet('data.parquet')",
    ),
    (
        rb"(?:#[^\n]*+\n)*+[-+.\d]++(?: qid:\d++)?"
        rb"(?:[ \t]++[1-9]?\d{0,8}:[-+.\deE]*+)++(?:\s*+\Z|[ \t]*+[#\r\n]|[ \t]\d*+\Z)",
        "a libsvm file",
        "x, y = sklearn.datasets.load_svmlight_file({name!r}); "
        "numpy.savez('data.npz', x=x.toarray(), y=y)",
    ),
]
_COMMENTED_ARFF = re.compile(r"\.arff(\.\w+)?$", re.IGNORECASE)


def refuse_unread(file: InputFile) -> None:
    # An ARFF file's opening comment can be longer than the head.
    head = (
        b"@relation " if _COMMENTED_ARFF.search(file.name) and file.head[:1] == b"%" else file.head
    )
    for pattern, what, line in _FORMATS:
        if re.match(pattern, head):
            raise InputError(
                f"{file.name} is {what}, and is not read. Convert it in Python: "
                + line.format(name=file.name)
            )
