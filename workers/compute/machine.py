"""What this process may use: cores, memory and GPUs, found without importing TensorFlow."""

import ctypes
import logging
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardscore import settings
from shardscore.errors import InputError

log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "gpu")


def _numbers(*paths: str) -> list[int]:
    """The numbers in some control group files, or none if any of them sets no limit."""
    with suppress(OSError, ValueError):
        words = [
            word for path in paths for word in Path("/sys/fs/cgroup", path).read_text().split()
        ]
        return [int(word) for word in words] if "-1" not in words else []
    return []


def _own_groups() -> list[str]:
    """This process's control group and those above it, any of which may set a limit."""
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        return [str(group) for group in (own, *own.parents)]
    return []


def _cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


@cache
def _quota() -> int:
    limits = [_numbers(f"{group}/cpu.max") for group in _own_groups()]
    limits.append(_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
    return min((math.ceil(limit[0] / limit[1]) for limit in limits if limit), default=2**16)


def threads(sharers: int = 1) -> int:
    """This process's share of the cores that it may run on, within its container's quota."""
    share = max(1, min(len(_cpus()) // max(1, sharers), _quota()))
    return max(1, int(settings.number("SHARDSCORE_THREADS", share)))


@cache
def cores_key() -> str:
    """The same for all processes that compete for these cores, in any container on the host."""
    host = socket.gethostname()
    with suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    cpus = _cpus()
    return f"{host}/{cpus[0]}-{cpus[-1]}/{len(cpus)}"


@cache
def _memory_limit() -> int:
    files = [f"{group}/memory.max" for group in _own_groups()] + ["memory/memory.limit_in_bytes"]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for file in files for limit in _numbers(file))])


def memory_bytes(sharers: int = 1) -> int:
    """The budget for models and their indexes: half of this process's share of the memory."""
    default = _memory_limit() / 2 / max(1, sharers)
    return int(settings.number("SHARDSCORE_MEMORY_GB", default / 1e9) * 1e9)


@cache
def _driver_gpus() -> tuple[int, str]:
    """How many GPUs the NVIDIA driver offers, or why it offers none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return (
            0,
            "the NVIDIA driver (libcuda.so.1) is not installed, or not passed to this container",
        )
    count = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0, f"the NVIDIA driver offers no device (CUDA error {error})"
    return count.value, "the NVIDIA driver offers no device"


@cache
def _tensorflow_sees_a_gpu() -> bool:
    """Asked in another process, so that this one holds none of the GPU's memory."""
    check = (
        "from shardscore.workers.compute.tensorflow_runtime import GPUS; raise SystemExit(not GPUS)"
    )
    return subprocess.run([sys.executable, "-P", "-c", check], capture_output=True).returncode == 0


def usable_gpus(device: str) -> list[str]:
    """The CUDA_VISIBLE_DEVICES value of each GPU that `device` allows."""
    if device not in DEVICES:
        raise InputError(f"--device must be one of {', '.join(DEVICES)}, not {device!r}.")
    if device == "cpu":
        return []
    count, why = _driver_gpus()
    if count and not _tensorflow_sees_a_gpu():
        count, why = 0, "TensorFlow cannot load CUDA. Install the gpu extra: pip install '.[gpu]'"
        if device == "auto":
            log.warning("Using the CPU, because %s", why)
    if count == 0 and device == "gpu":
        raise InputError(f"There is no usable GPU: {why}. Use --device cpu or auto to go without.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (visible.split(",") if visible else [str(index) for index in range(count)])[:count]
