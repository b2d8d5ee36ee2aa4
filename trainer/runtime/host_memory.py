"""How much of this host's memory a job on the CPU may plan for."""

import contextlib
import os
from pathlib import Path

_SHARE = 0.8  # the rest is for TensorFlow itself, input and checkpoints in flight


def usable() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            total = min(total, int(Path(limit).read_text()))
    return int(total * _SHARE)
