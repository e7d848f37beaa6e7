"""What a supervisor asks of the store. Its duties are called here, instead of on a timer."""

from pathlib import Path

import pytest

from shardscore import schedule
from shardscore.storage import open_store
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.processes import WorkerSettings
from shardscore.workers.cluster.rounds import IDLE_SECONDS, Rounds, last_round
from shardscore.workers.cluster.scheduler import Scheduler
from tests.harness import blobs, free_port

JOB = {"train": "data.csv", "test": "data.csv", "k": 1}


class Counted:
    """A store that lists the requests made of it."""

    def __init__(self, store):
        self._store, self.requests = store, []

    def __getattr__(self, name):
        if callable(found := getattr(self._store, name)):
            self.requests.append(name)
        return found


class Supervisors:
    def __init__(self, cluster):
        self.redis, self.store = cluster.redis, Counted(open_store())
        self.broker = Broker(cluster.url, self.store)
        self.rounds = [Rounds(self.broker) for _ in range(3)]
        self.schedulers = [Scheduler(self.broker, name, WorkerSettings()) for name in "abc"]

    def tick(self):
        """Return the requests that all of them made."""
        self.store.requests.clear()
        for rounds, scheduler in zip(self.rounds, self.schedulers, strict=True):
            rounds.take_turn()
            scheduler.tick()
        return self.store.requests

    def let_the_idle_time_pass(self):
        keys = self.redis.keys("*:turn:*")
        assert max(map(self.redis.ttl, keys)) > 10 < IDLE_SECONDS
        self.redis.delete(*keys)

    def crons(self):
        return {known.definition.cron for one in self.schedulers for known in one.schedules()}


@pytest.fixture
def supervisors(cluster):
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")
    for name in "abcde":
        schedule.add(name, cron="@yearly", **JOB)
    idle = Supervisors(cluster)
    idle.tick()
    yield idle
    idle.broker.close()


def test_idle_supervisors_share_one_listing_for_all_jobs_and_schedules(supervisors):
    for _ in range(2):
        assert not any(supervisors.tick() for _ in range(20))
        supervisors.let_the_idle_time_pass()
        assert supervisors.tick() == ["names"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_new_job_is_seen_at_once(supervisors, cluster, by_hand):
    schedule.run_now("a") if by_hand else cluster.submit(**blobs())
    supervisors.tick()
    assert last_round(supervisors.broker).backlog.steps == 1
    assert any(known.current for known in supervisors.schedulers[0].schedules()) == by_hand


def test_a_changed_schedule_is_seen_at_once_or_without_redis_in_the_next_round(supervisors):
    schedule.add("f", cron="0 0 2 1 *", **JOB)
    supervisors.tick()
    assert supervisors.crons() == {"@yearly", "0 0 2 1 *"}
    schedule.remove("f", broker=f"redis://127.0.0.1:{free_port()}")
    supervisors.tick()
    assert supervisors.crons() == {"@yearly", "0 0 2 1 *"}
    supervisors.let_the_idle_time_pass()
    supervisors.tick()
    assert supervisors.crons() == {"@yearly"}


def test_everything_is_read_again_after_redis_has_lost_its_data(supervisors):
    supervisors.redis.flushall()
    assert {"names", "read"} <= set(supervisors.tick())
