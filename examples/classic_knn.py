"""The classic TensorFlow KNN recipe: L1, k=5, on 2,000 + 200 digits. It gets 174 right.

python examples/classic_knn.py MNIST_FOLDER
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import shardscore


def read(name: str, header_bytes: int) -> np.ndarray:
    content = gzip.decompress(Path(sys.argv[1], f"{name}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)


np.random.seed(13)
train_rows = 5000 + np.random.choice(55_000, 2000, replace=False)  # The first 5,000 are held out.
test_rows = np.random.choice(10_000, 200, replace=False)
train, test = (
    (
        read(f"{name}-images-idx3", 16).reshape(-1, 28, 28)[rows],
        read(f"{name}-labels-idx1", 8)[rows],
    )
    for name, rows in (("train", train_rows), ("t10k", test_rows))
)
print(shardscore.run(train, test, metric="l1", k=5, out="classic-knn"))
print("The report is classic-knn/report.html")
