"""How many cores this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available() -> int:
    """By its affinity, and by the quotas of its control group and all those above it."""
    return min([len(os.sched_getaffinity(0)), *quotas(Path("/"))])


def quotas(root: Path) -> Iterator[int]:
    """In cores. A container may show its own group as the top one, so a missing folder is skipped."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)):
            try:
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            except (OSError, ValueError):  # A quota of "max" is none.
                continue
            if quota > 0:
                yield math.ceil(quota / period)
