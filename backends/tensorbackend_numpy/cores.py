"""How many threads the process should use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

from tensorbackend.errors import ArgumentError


def default_threads() -> int:
    """`TENSORBACKEND_NUM_THREADS`, else the least of the affinity, the cgroup's quota and `OMP_NUM_THREADS`."""
    named = os.environ.get("TENSORBACKEND_NUM_THREADS", "").strip()
    if named:
        if not named.isdecimal() or int(named) < 1:
            raise ArgumentError(f"TENSORBACKEND_NUM_THREADS must be a positive integer, not {named!r}", phase="run")
        return int(named)
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    with suppress(OSError):
        limits += cgroup_quotas(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(limit for limit in limits if limit > 0)


def cgroup_quotas(membership: str, root: Path) -> list[int]:
    """The cores allowed by each of the process's cgroups and their ancestors, in either version of cgroups."""
    quotas = []
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, names = (root / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else (root, ("cpu.max",))
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((top / folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas
