"""Runs simulated clients' tasks, in this process or on a pool of forked ones."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flclient.mod import answer
from flserver.errors import RunError

#: A reply, and the client's context after it.
Result = tuple[Message, Context]

_LOST = "a training process died, perhaps for lack of memory; try a lower client.workers"
_forked_app: ClientApp


class Workers:
    """A client's context travels with its task, so which process runs it makes no difference."""

    def __init__(self, app: ClientApp, count: int) -> None:
        self._app = app
        self._pool = None
        if count > 1:
            self._pool = ProcessPoolExecutor(
                count, multiprocessing.get_context("fork"), _become_worker, (app,)
            )
            self._pool.submit(int).result()  # Fork now, before the run starts threads.

    def submit(self, message: Message, context: Context) -> Callable[[], Result]:
        """Start a task and return a function that waits for its result."""
        if self._pool is None:
            return functools.cache(lambda: _run(self._app, message, context))
        try:
            return functools.partial(_result, self._pool.submit(_run_forked, message, context))
        except BrokenProcessPool as error:
            raise RunError(_LOST) from error

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _result(future: Future[Result]) -> Result:
    try:
        return future.result()
    except BrokenProcessPool as error:
        raise RunError(_LOST) from error


def _run(app: ClientApp, message: Message, context: Context) -> Result:
    return answer(app, message, context), context


def _run_forked(message: Message, context: Context) -> Result:
    return _run(_forked_app, message, context)


def _become_worker(app: ClientApp) -> None:
    global _forked_app
    _forked_app = app
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would otherwise wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
