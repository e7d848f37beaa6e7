"""Make the benchmarks' real data sets, in the folder that SHARDSCORE_DATA names.

    python -m benchmarks.make_data cnn-features MODEL.SAFETENSORS
    python -m benchmarks.make_data debian-sections [ROWS]
    python -m benchmarks.make_data shuttle

cnn-features: MNIST through the weights of timm/resnet18.a1_in1k. It needs `safetensors`.
debian-sections: package descriptions, from `apt-cache dumpavail`, through all-MiniLM-L6-v2. It
    needs `huggingface_hub`, `tokenizers` 1.0 and `onnxruntime`.
    The rows differ between Debian's releases.
shuttle: NASA's Statlog (Shuttle) table, as the `river` package ships it.
"""

import re
import subprocess
import sys
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import DATA, mnist

PICTURE_SIDE = 40  # The smallest at which the last layer still pools over several places.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SENTENCE_MODEL = "Xenova/all-MiniLM-L6-v2"


def resnet_features(weights_file: str, pictures: Any) -> Any:
    """512 pooled features for each of the uint8 (rows, height, width, 1 or 3) pictures."""
    import tensorflow as tf
    from safetensors.numpy import load_file

    weights = load_file(weights_file)

    def padding(size: int) -> list[list[int]]:
        return [[0, 0], [size, size], [size, size], [0, 0]]

    def convolve(values: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        filters = weights[f"{convolution}.weight"].transpose(2, 3, 1, 0) * gain
        return tf.nn.conv2d(values, filters, stride, padding(len(filters) // 2)) + bias

    @tf.function(autograph=False)
    def network(batch: Any) -> Any:
        values = (tf.image.resize(batch, [PICTURE_SIDE] * 2) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        values = tf.nn.relu(convolve(values, "conv1", "bn1", 2))
        values = tf.nn.max_pool2d(tf.pad(values, padding(1)), 3, 2, "VALID")
        for block in (f"layer{layer}.{place}" for layer in (1, 2, 3, 4) for place in (0, 1)):
            stride = 2 if f"{block}.downsample.0.weight" in weights else 1
            inner = tf.nn.relu(convolve(values, f"{block}.conv1", f"{block}.bn1", stride))
            if stride == 2:
                values = convolve(values, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            values = tf.nn.relu(values + convolve(inner, f"{block}.conv2", f"{block}.bn2"))
        return tf.reduce_mean(values, (1, 2))

    return np.concatenate([network(pictures[at : at + 250]) for at in range(0, len(pictures), 250)])


def cnn_features(weights_file: str) -> None:
    data = mnist()
    train, test = (resnet_features(weights_file, rows.reshape(-1, 28, 28, 1)) for rows in data[::2])
    np.savez(DATA / "cnn-features.npz", **data._replace(train=train, test=test)._asdict())


def sentence_embeddings(sentences: list[str]) -> Any:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(SENTENCE_MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(SENTENCE_MODEL, "onnx/model.onnx"))
    sums = []
    for start in range(0, len(sentences), 64):
        batch = tokenizer.encode_batch(sentences[start : start + 64])
        unpadded = [sentence.ids[: sum(sentence.attention_mask)] for sentence in batch]
        tokens = np.array(list(zip_longest(*unpadded, fillvalue=0)), np.int64).T.copy()
        mask = (tokens != 0).astype(np.int64)
        inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        sums.append((session.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1))
    vectors = np.concatenate(sums)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


def debian_sections(rows: str = "50000") -> None:
    packages = {}
    for entry in subprocess.check_output(["apt-cache", "dumpavail"], text=True).split("\n\n"):
        fields = dict(re.findall(r"^(Package|Section|Description)(?:-en)?: (.*)", entry, re.M))
        if len(fields) == 3:
            packages[fields["Package"]] = fields
    if len(packages) < int(rows):
        raise SystemExit(f"apt knows only {len(packages)} packages. Run `apt-get update`.")
    names = np.random.default_rng(0).choice(sorted(packages), int(rows), replace=False).tolist()
    vectors = sentence_embeddings([packages[name]["Description"] for name in names])
    table = pa.table(
        {
            "package": names,
            "label": [packages[name]["Section"].rpartition("/")[2] for name in names],
            "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        }
    )
    folder, split = DATA / "debian-sections", len(table) * 4 // 5
    folder.mkdir(exist_ok=True)
    pq.write_table(table[:split], folder / "train.parquet")
    pq.write_table(table[split:], folder / "test.parquet")


def shuttle() -> None:
    from river.datasets import Shuttle

    table = np.array([[*features.values(), label] for features, label in Shuttle()])
    np.random.default_rng(0).shuffle(table)
    values, labels, split = table[:, :-1].astype(np.float32), table[:, -1], len(table) * 4 // 5
    np.savez(
        DATA / "shuttle.npz",
        train=values[:split],
        train_labels=labels[:split],
        test=values[split:],
        test_labels=labels[split:],
    )


if __name__ == "__main__":
    makers = {"cnn-features": cnn_features, "debian-sections": debian_sections, "shuttle": shuttle}
    if len(sys.argv) < 2 or sys.argv[1] not in makers:
        raise SystemExit(__doc__)
    DATA.mkdir(parents=True, exist_ok=True)
    makers[sys.argv[1]](*sys.argv[2:])
