"""The hook by which an emulated network makes a small model travel as a large one.

The sender adds zeros to its arrays and the receiver drops them, so no peer needs to know.
"""

_ratio = 1.0


def set_ratio(ratio: float) -> None:
    """Make this process and its later forks send `ratio` bytes, at least 1, per byte of arrays."""
    global _ratio
    _ratio = max(ratio, 1.0)


def padded(size_bytes: int) -> int:
    """The bytes that are sent for this many bytes of arrays."""
    return round(size_bytes * _ratio)
