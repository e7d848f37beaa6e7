"""The classic recipe: mini-batch gradient descent from standard normal weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.tensorflow_runtime import tf
from shardscore.workers.models.softmax.objective import cross_entropy


def descend(
    features: Array, labels: Array, classes: int, *, batch_size: int, rate: float, seed: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the weights and bias after each epoch, without end. `features` are scaled float32."""
    random, count = np.random.default_rng(seed), len(features)
    size = min(batch_size, count)
    batches = -(-count // size)
    inputs = tf.identity(features), tf.identity(labels.astype(np.int32))

    def epoch(features: Any, labels: Any, order: Any, weights: Any, bias: Any) -> Any:
        def update(batch: Any, weights: Any, bias: Any) -> Any:
            rows = tf.maximum(order[batch], 0)
            real = tf.cast(order[batch] >= 0, tf.float32)[:, None]  # The last batch is padded.
            chosen = tf.gather(features, rows)
            slopes = cross_entropy(chosen, tf.gather(labels, rows), weights, bias)[2]
            slopes *= real * (rate / tf.reduce_sum(real))
            weights -= tf.matmul(chosen, slopes, transpose_a=True)
            return batch + 1, weights, bias - tf.reduce_sum(slopes, 0)

        return tf.while_loop(lambda batch, *_: batch < batches, update, (0, weights, bias))[1:]

    compiled = tf.function(epoch, jit_compile=True, autograph=False)
    weights = random.standard_normal((features.shape[1], classes), np.float32)
    bias = random.standard_normal(classes, np.float32)
    while True:
        order = np.full(batches * size, -1, np.int32)
        order[:count] = random.permutation(count)
        stepped = compiled(
            *inputs, *map(tf.constant, (order.reshape(batches, size), weights, bias))
        )
        weights, bias = (part.numpy() for part in stepped)
        yield weights, bias
