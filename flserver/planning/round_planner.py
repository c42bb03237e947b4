"""Phase 1 of Algorithm 2: from estimates to the clients that a round waits for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from ipaddress import IPv4Address
from statistics import median_low

from flserver.dispatch.channel import Channel
from flserver.dispatch.dispatcher import Dispatcher, Task
from flserver.methods.base import Method
from flserver.planning.controller_link import ControllerLink
from flserver.planning.past_times import PastTimes
from flserver.update import Forecast
from sdn_protocol.messages import EstimateReply

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    forecasts: dict[str, Forecast]
    sync: frozenset[str]
    #: Seconds after the round's start before each client may be given its task.
    delays_s: dict[str, float]
    reply: EstimateReply | None


def _is_ipv4(address: str) -> bool:
    """The controller routes nothing else; such a client goes by its history."""
    try:
        IPv4Address(address)
    except ValueError:
        return False
    return True


def _left_s(task: Task, forecast: Forecast, now_s: float) -> float:
    """What is left of a task. One given before any compute time was known takes today's."""
    compute_s = forecast.compute_s if task.row.predicted_compute_s is None else None
    return max(0.0, task.row.start_s + task.expected_s + (compute_s or 0.0) - now_s)


class RoundPlanner:
    def __init__(
        self,
        method: Method,
        advisor: ControllerLink,
        history: PastTimes,
        channel: Channel,
        dispatcher: Dispatcher,
    ) -> None:
        self._method, self._advisor, self._history = method, advisor, history
        self._channel, self._dispatcher = channel, dispatcher
        self._left_behind: set[str] = set()

    def plan(self, number: int, addresses: Mapping[str, str], now_s: float) -> Plan:
        """Plan a round for the clients at `addresses`."""
        on_wire = self._dispatcher.on_wire
        busy = {c: task for c, task in self._dispatcher.tasks.items() if c in addresses}
        downloads = {c: on_wire(self._channel.download_bytes(c)) for c in addresses}
        upload_bytes = max(1, on_wire(self._channel.upload_bytes()))
        idle = addresses.keys() - busy or addresses
        # A client that holds the present model downloads nothing, which is no size to plan for.
        usual_bytes = median_low(downloads[c] or upload_bytes for c in idle)
        forecasts = self._history.forecasts(downloads, upload_bytes)

        routed = {c: address for c, address in addresses.items() if _is_ipv4(address)}
        reply = self._advisor.estimate(
            number,
            clients=routed,
            model_bytes=usual_bytes,
            upload_bytes=upload_bytes,
            busy=sorted(busy.keys() & routed),
            compute_s={c: s for c in routed if (s := forecasts[c].compute_s) is not None},
            relaxed=sorted(self._left_behind & routed.keys()),
            stagger=self._method.staggers,
        )
        estimates = reply.estimates if reply and self._method.uses_estimates else {}
        delays_s = {c: s for c, s in reply.start_s.items() if c not in busy} if reply else {}
        for client, forecast in forecasts.items():
            if client in estimates:
                s2c_s, c2s_s = estimates[client]
                s2c_s *= downloads[client] / usual_bytes
                forecast = replace(forecast, s2c_s=s2c_s, c2s_s=c2s_s)
            left_s = _left_s(busy[client], forecast, now_s) if client in busy else 0.0
            forecasts[client] = replace(forecast, wait_s=left_s + delays_s.get(client, 0.0))

        excused = {c: "its last task is overdue" for c, task in busy.items() if task.overdue}
        if reply and reply.estimates.keys() - excused:
            excused |= dict.fromkeys(reply.unreachable, "the controller has no path to it")
        candidates = {c: forecast for c, forecast in forecasts.items() if c not in excused}
        if self._method.stage1.privacy:  # Its round is worth nothing with a client missing.
            sync = frozenset(forecasts)
        else:
            sync = frozenset(self._method.split(candidates).sync if candidates else ())
        self._left_behind = set(addresses) - sync if sync else set()
        self._explain(number, forecasts, sync, excused)
        return Plan(forecasts, sync, delays_s, reply)

    def _explain(
        self,
        number: int,
        forecasts: Mapping[str, Forecast],
        sync: frozenset[str],
        excused: Mapping[str, str],
    ) -> None:
        boundary_s = max((forecasts[client].completion_s for client in sync), default=0.0)
        for client in sorted(self._left_behind):
            if client in excused:
                log.warning("round %d does not wait for %s: %s", number, client, excused[client])
                continue
            forecast = forecasts[client]
            log.info(
                "round %d: %s is asynchronous: it needs %.1f s (wait %.1f, down %.1f, "
                "compute %.1f, up %.1f), and the synchronous clients %.1f s",
                number,
                client,
                forecast.completion_s,
                forecast.wait_s,
                forecast.s2c_s or 0,
                forecast.compute_s or 0,
                forecast.c2s_s or 0,
                boundary_s,
            )
