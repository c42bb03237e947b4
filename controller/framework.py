"""Chooses the OpenFlow framework: Ryu under `ryu-manager`, and its fork os-ken otherwise."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

Result = TypeVar("Result")

NAME = "ryu" if "ryu.base.app_manager" in sys.modules else "os_ken"


def load(module: str) -> Any:
    """Import one of the framework's modules."""
    return import_module(f"{NAME}.{module}")


def app_class() -> Any:
    """The base class of an application."""
    manager = load("base.app_manager")
    return manager.RyuApp if NAME == "ryu" else manager.OSKenApp


def prepare_threads() -> None:
    """Let a native thread compute and log while the switches are being served."""
    if NAME == "ryu":
        # At the default 5 ms, each socket call of the one green loop would wait that long behind
        # a busy solver. Among os-ken's many threads, a short interval only makes them thrash.
        sys.setswitchinterval(0.0005)
        # Eventlet has made these locks green, and a green lock hangs across native threads.
        native = import_module("eventlet.patcher").original("threading")
        logging._lock = native.RLock()  # type: ignore[attr-defined]
        for handler in logging.getLogger().handlers:
            handler.lock = native.RLock()


def run_in_thread(work: Callable[[], Result]) -> Result:
    """Run `work` so that it holds up only the calling thread, even a green one."""
    return import_module("eventlet.tpool").execute(work) if NAME == "ryu" else work()
