"""The server's requests to the controller. Training goes on if they fail."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import ValidationError

from flserver.planning.relaying import Relayed
from flserver.results import prometheus
from flserver.results.rows import TaskRow
from hybridflow_utils.errors import InputError
from sdn_protocol.client import Controller, ControllerError, NoReplyError
from sdn_protocol.messages import EstimateReply, EstimateRequest, ReportRequest, describe

log = logging.getLogger(__name__)
T = TypeVar("T")

#: A controller that gave no reply is left alone this long, so that a hang costs little.
RETRY_S = 10.0
_ROUNDS_KEPT = 100


class ControllerLink:
    def __init__(
        self, controller: Controller | None, server: str, now: Callable[[], float]
    ) -> None:
        if controller and not server:
            raise InputError("the controller needs the server's address")
        self._controller, self._server, self._now = controller, server, now
        self._retry_s: float | None = None
        self._planned: dict[int, frozenset[str]] = {}  # by round: the clients given a path
        self.faults = 0
        #: Rounds in which the controller routed nobody, and the last of them.
        self.rounds_unrouted = self._last_unrouted = 0

    def _ask(self, request: Callable[[Controller], T]) -> T | None:
        if self._controller is None or (self._retry_s and self._now() < self._retry_s):
            return None
        try:
            reply = request(self._controller)
        except (ControllerError, ValidationError) as error:
            cause = describe(error) if isinstance(error, ValidationError) else error
            log.warning("going on from measured history, without the controller: %s", cause)
            prometheus.CONTROLLER_FAULTS.inc()
            self.faults += 1
            self._retry_s = self._now() + RETRY_S if isinstance(error, NoReplyError) else None
            return None
        if self._retry_s:
            log.info("the controller answers again")
        self._retry_s = None
        return reply

    def estimate(self, number: int, **fields: Any) -> EstimateReply | None:
        """The Estimate Request; `fields` are those of `EstimateRequest`."""
        reply = self._ask(
            lambda c: c.estimate(EstimateRequest(round=number, server=self._server, **fields))
        )
        self._planned[number] = frozenset(reply.estimates if reply else ())
        self._planned.pop(number - _ROUNDS_KEPT, None)
        if self._controller and not self._planned[number] and number != self._last_unrouted:
            self.rounds_unrouted, self._last_unrouted = self.rounds_unrouted + 1, number
            if reply:
                log.warning("round %d: the controller has a path to no client", number)
        return reply

    def report(self, tasks: Sequence[TaskRow], relayed: Relayed | None = None) -> None:
        """The Measurement Report: each task under the round that gave it its paths.

        Times of a direction that was `relayed` say nothing of the direct paths.
        """
        if relayed and relayed.members and tasks:
            number = max(task.round for task in tasks)
            self._report(round=number, measurements={}, relayed_s=relayed.measured_s(tasks))
            down, up = not relayed.download, not relayed.upload
            tasks = [
                replace(t, s2c_s=down * (t.s2c_s or 0), c2s_s=up * (t.c2s_s or 0)) for t in tasks
            ]
        times: dict[int, dict[str, tuple[float, float]]] = defaultdict(dict)
        sizes: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
        for task in tasks:
            planned = task.client in self._planned.get(task.round, ())
            measured = task.s2c_s or 0.0, task.c2s_s or 0.0  # to the controller 0 is "not measured"
            if planned and any(measured) and task.s2c_bytes and task.c2s_bytes:
                times[task.round][task.client] = measured
                sizes[task.round][task.client] = (task.s2c_bytes, task.c2s_bytes)
        for number in sorted(times):
            self._report(round=number, measurements=times[number], sizes=sizes[number])

    def _report(self, **fields: Any) -> None:
        self._ask(lambda controller: controller.report(ReportRequest(**fields)))

    def picture(self, plan: EstimateReply | None) -> dict[str, Any] | None:
        """The links and the chosen paths, for the run's records."""
        if plan is None or (snapshot := self._ask(lambda c: c.snapshot())) is None:
            return None
        return plan.model_dump(include={"round", "paths", "relay"}) | snapshot.model_dump(
            exclude={"ok"}
        )

    def state(self) -> dict[str, Any]:
        return {"faults": self.faults, "rounds_unrouted": self.rounds_unrouted}

    def restore(self, state: dict[str, Any]) -> None:
        self.faults, self.rounds_unrouted = state.get("faults", 0), state.get("rounds_unrouted", 0)
