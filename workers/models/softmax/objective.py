"""Cross-entropy over a data set and its gradient, computed by TensorFlow in float32."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.resources import Resources
from shardscore.workers.compute.tensorflow_runtime import tf

_BLOCK_VALUES = 2**24


def rescaled(features: Array, shift: Array, scale: Array, resources: Resources) -> Array:
    """(features - shift) / scale as float32, with the subtraction in float64."""
    result, inverse = np.empty(features.shape, np.float32), 1 / scale

    def convert(part: slice) -> None:
        np.multiply(features[part] - shift, inverse, out=result[part], casting="same_kind")

    resources.map(convert, resources.batches(len(features), max(1, 2**16 // features.shape[1])))
    return result


def cross_entropy(features: Any, labels: Any, weights: Any, bias: Any) -> tuple[Any, Any, Any]:
    """Each row's logits, loss, and gradient with respect to its logits."""
    logits = tf.matmul(features, weights) + bias
    losses, slopes = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)
    return logits, losses, slopes


@cache
def _programs() -> tuple[Any, Any]:
    """Plain graphs: on a CPU, XLA runs these two matrix products no faster and compiles first."""
    matrix, labels = tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int32)

    def gradient(features: Any, labels: Any, weights: Any, bias: Any) -> Any:
        _, losses, slopes = cross_entropy(features, labels, weights, bias)
        by_weights = tf.matmul(slopes, features, transpose_a=True)
        return tf.reduce_sum(tf.cast(losses, tf.float64)), by_weights, tf.reduce_sum(slopes, 0)

    def quality(features: Any, labels: Any, weights: Any, bias: Any) -> Any:
        logits, losses, _ = cross_entropy(features, labels, weights, bias)
        right = tf.math.count_nonzero(tf.argmax(logits, 1, tf.int32) == labels)
        return tf.reduce_sum(tf.cast(losses, tf.float64)), right

    signature = [matrix, labels, matrix, tf.TensorSpec([None])]
    first, second = (tf.function(f, signature, autograph=False) for f in (gradient, quality))
    return first, second


class Examples:
    """Labelled rows as tensors: resident if they fit the memory budget, else made for each pass."""

    def __init__(
        self,
        features: Array,
        labels: Array,
        classes: int,
        scaling: tuple[Array, Array],
        resources: Resources,
        rows: Array | None = None,
    ) -> None:
        self._source, self._scaling, self._resources = (features, labels), scaling, resources
        self.count, self.classes = len(features) if rows is None else len(rows), classes
        parts = Resources().batches(
            self.count, max(1, _BLOCK_VALUES // max(features.shape[1], classes))
        )
        self._parts = [part if rows is None else rows[part] for part in parts]
        self._resident: list[tuple[Any, Any]] | None = None
        if self.count * features.shape[1] * 4 <= resources.memory_bytes // 2:
            try:
                self._resident = list(self._blocks())
            except tf.errors.OpError:  # The device has less memory than the host.
                self._resident = None

    def _blocks(self) -> Iterator[tuple[Any, Any]]:
        if self._resident is not None:
            yield from self._resident
            return
        features, labels = self._source
        for part in self._parts:
            values = rescaled(features[part], *self._scaling, self._resources)
            yield tf.identity(values), tf.identity(labels[part].astype(np.int32))

    def _mean(self, program: Any, weights: Array, bias: Array) -> list[Any]:
        model = tf.constant(weights.astype(np.float32)), tf.constant(bias.astype(np.float32))
        sums: list[Any] = []
        for block in self._blocks():
            parts = [part.numpy().astype(np.float64) for part in program(*block, *model)]
            sums = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts
        return [total / self.count for total in sums]

    def gradient(self, weights: Array, bias: Array) -> tuple[float, Array, Array]:
        """The mean loss, and its gradients by the weights and by the bias."""
        loss, by_weights, by_bias = self._mean(_programs()[0], weights, bias)
        return float(loss), by_weights.T, by_bias

    def quality(self, weights: Array, bias: Array) -> tuple[float, float]:
        """The mean loss and the accuracy."""
        loss, accuracy = self._mean(_programs()[1], weights, bias)
        return float(loss), float(accuracy)
