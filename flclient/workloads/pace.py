"""Holds an app to its stated compute time, on the wall clock or on a virtual one."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.app import Message

from flclient.call import current_call

log = logging.getLogger(__name__)


class Pace:
    """Of one site. If it `sleeps`, no step or call ends before its time."""

    def __init__(self, sleeps: bool) -> None:
        #: The stated time of all that the site has done.
        self.stated_s = 0.0
        self._sleeps = sleeps
        self._step_s = 0.0  # in its last call
        self._origin_s = 0.0  # on the wall clock, of `stated_s`

    def run(
        self,
        app: Callable[[], Message],
        call_s: Callable[[Message | None], float],
        step_s: float | None = None,
    ) -> Message:
        """A declared loop takes `step_s` for each step. Otherwise `call_s` goes by the reply."""
        call, began_s, reply = current_call.get(), self.stated_s, None
        self._origin_s = time.monotonic() - began_s
        if call and call.pause_at is not None:
            call.on_step.append(lambda: self._reach(self.stated_s + (step_s or self._step_s)))
            call.around_pause.append(self._stopped)
        try:
            reply = app()
        finally:
            steps = call.steps if call else 0
            stated_s = steps * step_s if steps and step_s is not None else call_s(reply)
            if steps and reply is not None:
                self._step_s = stated_s / steps
            elif call and steps and call.on_step:  # It was cut short, and its steps have counted.
                stated_s = 0
            self.stated_s = max(self.stated_s, began_s + stated_s)
        if self._sleeps and reply.has_content():
            spent_s = time.monotonic() - self._origin_s - began_s
            overran = spent_s > stated_s + (step_s or self._step_s if call and call.on_step else 0)
            if overran:
                log.warning("Training took %.2f s, over its stated %.2f s", spent_s, stated_s)
            for metrics in reply.content.metric_records.values():
                metrics["overran"] = int(overran)
            self._reach(self.stated_s)
        return reply

    def _reach(self, stated_s: float) -> None:
        self.stated_s = stated_s
        if self._sleeps:
            time.sleep(max(0.0, self._origin_s + stated_s - time.monotonic()))

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        began_s = time.monotonic()
        yield
        self._origin_s += time.monotonic() - began_s
