"""The compiled pass over a shard's scores. It stands alone so that only scoring loads Numba."""

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.jit import kernel


@kernel
def bin_confidences(
    truth: Array,
    predicted: Array,
    confidence: Array,
    log_probability: Array,
    unit: int,
    bins: Array,
) -> int:
    """Add each labelled row to its bin's (rows, correct, confidence), and return their loss.

    Confidence and loss are summed in whole multiples of 1 / `unit`.
    """
    loss = 0
    count = len(bins)
    for row in range(len(truth)):
        if truth[row] >= 0:
            place = np.uint64(max(0, min(int(confidence[row] * count), count - 1)))
            bins[place, 0] += 1
            bins[place, 1] += truth[row] == predicted[row]
            bins[place, 2] += int(confidence[row] * unit)
            loss += int(log_probability[row] * -unit)
    return loss
