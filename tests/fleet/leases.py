"""Watching a step's lease in Redis."""

from shardscore.workers.broker.leases import LEASE_SECONDS
from tests.harness import until


def lease_key(cluster, job, step):
    return until(lambda: cluster.redis.keys(f"*:lease:{job.job_id}:{step}"))[0]


def outlive_a_lease(cluster, job, step):
    """Wait until Redis has dropped a key that was set after the step's lease, and for as long."""
    owner = cluster.redis.get(key := lease_key(cluster, job, step))
    cluster.redis.set("never renewed", 1, ex=LEASE_SECONDS)
    until(lambda: not cluster.redis.exists("never renewed"))
    assert cluster.redis.get(key) == owner
