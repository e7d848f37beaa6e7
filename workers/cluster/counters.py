"""What a worker counts for `worker --metrics`.

Its fleet names a folder in PROMETHEUS_MULTIPROC_DIR. Each process counts in a file there, and the
supervisor adds the files up.
"""

from prometheus_client import Counter, Histogram

ROWS = Counter("shardscore_rows_scored", "Rows that this fleet has scored.")
REJECTS = Counter("shardscore_rows_rejected", "Rows that this fleet has rejected.")
RETRIES = Counter("shardscore_step_retries", "Steps begun again after a failure or a lost worker.")
STEP_SECONDS = Histogram(
    "shardscore_step_seconds",
    "How long this fleet's steps took.",
    ["action"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000),
)
