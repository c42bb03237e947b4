"""How much more memory this process can take."""

from contextlib import suppress
from pathlib import Path

import psutil

#: A container's limit, under cgroup v2 and v1.
_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def available_bytes() -> int:
    """What the machine has available without swapping, within a container's limit."""
    available = psutil.virtual_memory().available
    for limit in _LIMITS:
        with suppress(OSError, ValueError):  # No such cgroup, or "max".
            available = min(available, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return max(0, int(available))


def shortage(needed_bytes: int) -> str | None:
    """Say what is needed and what there is, if that many more bytes do not fit."""
    available = available_bytes()
    if needed_bytes <= available:
        return None
    return f"needs {needed_bytes / 1e6:,.0f} MB of memory, and {available / 1e6:,.0f} MB is free"
