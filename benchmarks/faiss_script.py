"""What a user of faiss would write to score MNIST: python faiss_script.py MNIST_FOLDER"""

import gzip
import sys
from pathlib import Path

import faiss
import numpy as np


def read(name: str, offset: int) -> np.ndarray:
    content = gzip.decompress(Path(sys.argv[1], f"{name}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=offset)


train, test = (
    read(f"{n}-images-idx3", 16).reshape(-1, 784).astype("f4") for n in ("train", "t10k")
)
labels, truth = (read(f"{name}-labels-idx1", 8) for name in ("train", "t10k"))
nearest = np.concatenate([faiss.knn(part, train, 5)[1] for part in np.split(test, 10)])
votes = (labels[nearest][:, :, None] == np.arange(10)).sum(axis=1)
print((votes.argmax(axis=1) == truth).mean())
