"""A SIGTERM handler that forked children do not inherit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_handlers: list[Handler] = []
_forking = threading.local()


@contextmanager
def on_sigterm(handler: Handler) -> Iterator[None]:
    """Handle SIGTERM in this process alone. Does nothing off the main thread, or if it is handled.

    `multiprocessing.Pool` ends its workers by SIGTERM, and waits for ever for one that survives.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    _handlers.append(handler)
    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        _restore_default()
        _handlers.remove(handler)


def _restore_default() -> None:
    if signal.getsignal(signal.SIGTERM) in _handlers:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _block() -> None:
    """Hold SIGTERM back during a fork: Python drops one that reaches a child as it starts."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_restore_default)
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_unblock)
