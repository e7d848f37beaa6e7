"""Sharing a machine's cores, memory and GPUs, on stand-ins for control groups and the driver."""

import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from shardscore import InputError
from shardscore.jobs.submit.submit import submit
from shardscore.models.compute import machine
from shardscore.models.compute.machine import Limit
from shardscore.storage import open_store
from shardscore.workers.broker import GPU_QUEUE, QUEUES, Broker
from shardscore.workers.cluster import processes
from shardscore.workers.cluster.reconcile import reconcile
from tests.harness import blobs

GB = 10**9


def fake_root(membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    return Path()


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 8 * GB}, [3], [8 * GB]),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, [], []),
        (
            "0::/pod/worker",
            {"pod/worker/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}
            | {"pod/worker/memory.max": GB, "pod/memory.max": 2 * GB, "other/memory.max": 1},
            [1],
            [GB, 2 * GB],
        ),
        (
            "4:memory:/batch\n3:cpu,cpuacct:/docker/abc\n0::/",
            {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}
            | {"memory/batch/memory.limit_in_bytes": GB},
            [4],
            [GB],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, [], []),
    ],
)
def test_limits_are_read_from_both_versions_of_control_groups(membership, files, cores, memory):
    root = fake_root(membership, files)
    assert [limit.amount for limit in machine.core_limits(root)] == cores
    assert [limit.amount for limit in machine.memory_limits(root)] == memory


@pytest.mark.parametrize(
    ("containers", "workers_in_each", "threads", "budget_gb"),
    [(16, 1, 4, 4), (1, 4, 1, 1), (1, 1, 4, 4), (64, 1, 1, 2)],
)
def test_each_limit_is_shared_among_the_workers_under_it(
    cluster, monkeypatch, containers, workers_in_each, threads, budget_gb
):
    """Containers with 4 cores and 8 GB, on a host with 64 cores and 256 GB."""
    roster = Broker(cluster.url, open_store()).roster
    monkeypatch.setattr(machine, "_cpus", lambda: list(range(64)))
    for container in map(str, range(containers)):
        cores, memory = [Limit(container, 4)], [Limit("host", 256 * GB), Limit(container, 8 * GB)]
        monkeypatch.setattr(machine, "_core_quotas", cores.copy)
        monkeypatch.setattr(machine, "_memory_limits", memory.copy)
        for worker in range(workers_in_each):
            sharers = roster.count_sharers("host", machine.shared_groups(), f"{container}-{worker}")
    assert machine.threads(sharers) == threads
    assert machine.memory_bytes(sharers) == budget_gb * GB


class Driver:
    """Stands for libcuda with three GPUs."""

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count.contents.value = 3
        return 0

    def cuDeviceGet(self, device, index):
        return 0

    def cuDeviceTotalMem_v2(self, size, device):
        size.contents.value = 80 * GB


@pytest.fixture
def gpus_in_use(monkeypatch):
    """Takes the GPUs on which TensorFlow fails."""

    def set_up(*taken):
        script = f"import os; exit(os.environ['CUDA_VISIBLE_DEVICES'] in {taken})"
        monkeypatch.setattr(machine, "_TRY_THE_GPU", script)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "_driver", Driver)
    for name in ("_driver_gpus", "_gpu_trouble"):  # Without their caches.
        monkeypatch.setattr(machine, name, getattr(machine, name).__wrapped__)
    return set_up


def test_a_full_gpu_is_passed_over_unless_one_is_required(gpus_in_use, caplog):
    gpus_in_use("1")
    assert machine.usable_gpus("auto") == machine.usable_gpus("gpu") == ["0", "2"]
    assert machine.usable_gpus("cpu") == []
    assert machine.gpu_memory_bytes() == 80 * GB
    gpus_in_use("0", "1", "2")
    assert machine.usable_gpus("auto") == []
    assert "Using the CPU, because GPU 0 is full" in caplog.text
    with pytest.raises(InputError, match="no usable GPU: GPU 0 is full"):
        machine.usable_gpus("gpu")


@pytest.mark.parametrize(
    ("device", "expected"),
    [("auto", {"0": 1, "2": 1, "-1": 2}), ("gpu", {"0": 2, "2": 2}), ("cpu", {"-1": 4})],
)
def test_each_worker_is_shown_only_its_own_gpu(gpus_in_use, monkeypatch, device, expected):
    gpus_in_use("1")
    idler = [sys.executable, "-c", "import signal; signal.pause()", "idler"]
    monkeypatch.setattr(processes, "module_command", lambda *_: idler)
    fleet = processes.Fleet(Broker(None, open_store()), processes.WorkerSettings(device=device))
    try:
        fleet.keep(4)
        workers = [psutil.Process(worker.process.pid) for worker in fleet._workers]
        assert Counter(worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers) == expected
    finally:
        fleet.kill()


def test_a_fit_goes_to_a_gpu_worker_for_as_long_as_there_is_one(cluster):
    broker = Broker(cluster.url, open_store())
    softmax, knn = (
        submit(broker.store, blobs() | {"model": model}) for model in ("softmax", "knn")
    )
    cpu_queues = tuple(queue for queue in QUEUES if queue != GPU_QUEUE)
    broker.announce("with-gpu", "worker", device="gpu")
    reconcile(broker, [softmax, knn], at_once=True)
    assert broker.queued((GPU_QUEUE,)) == [(softmax.id, "fit")]
    assert broker.queued(cpu_queues) == [(knn.id, "0")]
    broker.roster.leave("with-gpu")
    reconcile(broker, [softmax, knn], at_once=True)
    assert sorted(broker.queued(cpu_queues)) == sorted([(softmax.id, "fit"), (knn.id, "0")])
    broker.close()
