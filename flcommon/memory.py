"""How much more memory this process can take, and giving back what it has freed."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

#: A container's limit, under cgroup v2 and v1.
_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
_LARGE_BYTES = 10**8
#: The heap is trimmed once in the time that a pass over the model would take at this rate.
_TRIM_BYTES_PER_S = 10e9


def available_bytes() -> int:
    """What the machine has available without swapping, within a container's limit."""
    available = psutil.virtual_memory().available
    for limit in _LIMITS:
        with suppress(OSError, ValueError):  # No such cgroup, or "max".
            available = min(available, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return max(0, int(available))


@contextmanager
def trimming(model_bytes: int) -> Iterator[None]:
    """With a large model, keep returning the heap's free pages to the system.

    Arrays that are replaced one by one leave holes, which glibc keeps: over a model's worth.
    """
    over = threading.Event()

    def trim() -> None:
        libc = ctypes.CDLL(None)
        while not over.wait(model_bytes / _TRIM_BYTES_PER_S):
            libc.malloc_trim(0)

    if model_bytes >= _LARGE_BYTES and platform.libc_ver()[0] == "glibc":
        threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def shortage(needed_bytes: int) -> str | None:
    """Say what is needed and what there is, if that many more bytes do not fit."""
    available = available_bytes()
    if needed_bytes <= available:
        return None
    return f"needs {needed_bytes / 1e6:,.0f} MB of memory, and {available / 1e6:,.0f} MB is free"
