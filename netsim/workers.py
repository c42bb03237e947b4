"""Hosts simulated sites, in this process or in forked ones."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from flwr.app import Message

from flserver.errors import RunError
from netsim.site import Answer, SimulatedSite

_LOST = "a training process died, perhaps for lack of memory; try a lower client.workers"


class _Sites:
    def __init__(self, make: Callable[[int], SimulatedSite]) -> None:
        self._make = make
        self._made: dict[int, tuple[int, SimulatedSite]] = {}

    def answer(self, number: int, life: int, message: Message) -> Answer:
        if number not in self._made or self._made[number][0] != life:
            if number in self._made:
                self._made[number][1].close()
            self._made[number] = life, self._make(number)
        return self._made[number][1].answer(message)

    def close(self) -> None:
        for _, site in self._made.values():
            site.close()


_forked_sites: _Sites


class Workers:
    """Each site stays in one process, which answers its messages in order."""

    def __init__(self, make: Callable[[int], SimulatedSite], count: int) -> None:
        self._sites, fork = _Sites(make), multiprocessing.get_context("fork")
        self._pools = [
            ProcessPoolExecutor(1, fork, _become_worker, (self._sites,))
            for _ in range(count if count > 1 else 0)
        ]
        for pool in self._pools:
            pool.submit(int).result()  # Fork now, before the run starts threads.

    def submit(self, site: int, life: int, message: Message) -> Callable[[], Answer]:
        """Return a function that waits for a site's answer. In a new `life` it has no state."""
        if not self._pools:
            answer = self._sites.answer(site, life, message)
            return lambda: answer
        try:
            pool = self._pools[site % len(self._pools)]
            return functools.partial(_result, pool.submit(_answer_forked, site, life, message))
        except BrokenProcessPool as error:
            raise RunError(_LOST) from error

    def close(self) -> None:
        self._sites.close()
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)


def _result(future: Future[Answer]) -> Answer:
    try:
        return future.result()
    except BrokenProcessPool as error:
        raise RunError(_LOST) from error


def _answer_forked(site: int, life: int, message: Message) -> Answer:
    return _forked_sites.answer(site, life, message)


def _become_worker(sites: _Sites) -> None:
    global _forked_sites
    _forked_sites = sites
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would otherwise wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
