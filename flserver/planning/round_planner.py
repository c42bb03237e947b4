"""Phase 1 of Algorithm 2: from estimates to the clients that a round waits for."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address
from statistics import median_low

from flserver.dispatch.channel import Channel
from flserver.dispatch.dispatcher import Dispatcher, Task
from flserver.grids.base import Site
from flserver.methods.base import Method
from flserver.planning.compression import CodecChoice
from flserver.planning.controller_link import ControllerLink
from flserver.planning.past_times import PastTimes
from flserver.planning.relaying import Relayed, Relaying
from flserver.sync.calls import Calls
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
    relayed: Relayed = field(default_factory=Relayed)


def _is_ipv4(address: str) -> bool:
    """The controller routes nothing else; such a client goes by its history."""
    try:
        IPv4Address(address)
    except ValueError:
        return False
    return True


def _left_s(task: Task, forecast: Forecast, now_s: float) -> float:
    """What is left of a task. One given before any compute time was known takes today's."""
    row = task.row
    compute_s = forecast.compute_s if row.predicted_compute_s is None else row.predicted_compute_s
    expected_s = Forecast(row.predicted_s2c_s, compute_s, row.predicted_c2s_s).task_s
    return max(0.0, row.start_s + expected_s - now_s)


class RoundPlanner:
    def __init__(
        self,
        method: Method,
        controller: ControllerLink,
        channel: Channel,
        codec: CodecChoice,
        dispatcher: Dispatcher,
        calls: Calls,
    ) -> None:
        self.past_times, self.relaying = PastTimes(), Relaying()
        self._method, self._controller, self._codec = method, controller, codec
        self._channel, self._dispatcher, self._calls = channel, dispatcher, calls
        self._left_behind: set[str] = set()

    def plan(self, sites: Mapping[str, Site], overdue: Collection[str], now_s: float) -> Plan:
        """Plan the method's round for the clients at `sites`, and choose its codec."""
        round_ = self._method.round_in_progress
        self.past_times.keep(sites)
        self._codec.declared = self._calls.declared(sites)
        slow = self._calls.rounds.plan(sites, overdue)
        bounds = (
            round_.number == round_.last,
            self._method.stage1.coarsest_codec,
            self._calls.rounds.active,
        )
        self._codec.apply(*bounds)
        forecasts, reply, costs = self._forecast(sites, now_s)
        waited_for = [cost for client, cost in costs.items() if client not in self._left_behind]
        changed = self._codec.revise(waited_for)
        self._codec.apply(*bounds)
        if changed:
            forecasts, reply, _ = self._forecast(sites, now_s)

        excused = {client: "its last task is overdue" for client in overdue if client in sites}
        may_skip = self._method.skips_unreachable and not round_.is_closing
        if may_skip and reply and reply.estimates.keys() - excused:
            excused |= dict.fromkeys(reply.unreachable, "the controller has no path to it")
        candidates = {c: forecast for c, forecast in forecasts.items() if c not in excused}
        if self._method.stage1.is_private:  # Its round is worth nothing with a client missing.
            sync = frozenset(forecasts)
        elif self._method.must_wait_for_all:
            sync = frozenset(forecasts).difference(overdue)
        else:
            sync = frozenset(self._method.split(candidates).sync if candidates else ())
        sync = self._calls.rounds.wait_for(sync - slow or sync)
        self._left_behind = set(sites) - sync if sync else set()
        self._explain(round_.number, forecasts, sync, excused)
        trees = reply.relay if reply else None
        relayed = self.relaying.use(
            trees, self._method.summable(forecasts), self._channel.summand_bytes
        )
        self._channel.sums = bool(relayed.summed)
        return Plan(forecasts, sync, self._delays_s(reply), reply, relayed)

    def learn(self, plan: Plan) -> None:
        self.relaying.learn(plan.relayed, self._channel.upload_bytes())

    def _delays_s(self, reply: EstimateReply | None) -> dict[str, float]:
        starts_s = reply.start_s if reply else {}
        undelayed = {
            *self._dispatcher.tasks,
            *(reply.relay.estimates if reply and reply.relay else ()),
        }
        return {client: s for client, s in starts_s.items() if client not in undelayed}

    def _forecast(
        self, sites: Mapping[str, Site], now_s: float
    ) -> tuple[dict[str, Forecast], EstimateReply | None, dict[str, tuple[float, float]]]:
        """Each client's forecast, the controller's reply, and the costs that a codec goes by."""
        channel, method = self._channel, self._method
        busy = {c: task for c, task in self._dispatcher.tasks.items() if c in sites}
        downloads = {c: channel.download_bytes(c) for c in sites}
        upload_bytes = max(1, channel.upload_bytes())
        if streamed := self._calls.rounds.round_bytes():
            downloads, upload_bytes = dict.fromkeys(sites, streamed), streamed
        idle = sites.keys() - busy or sites
        # A client that holds the present model downloads nothing, which is no size to plan for.
        usual_bytes = median_low(downloads[c] or upload_bytes for c in idle)
        forecasts = self.past_times.forecasts(downloads, upload_bytes)

        routed = {c: site.address for c, site in sites.items() if _is_ipv4(site.address)}
        together = {c: downloads[c] for c in routed if c not in busy and c not in self._left_behind}
        relays = [c for c, site in sites.items() if site.relays and method.relays and not streamed]
        summed = len(together.keys() & method.summable(forecasts)) if relays else 0
        summand_bytes = channel.wire_bytes(channel.summand_bytes(summed)) if summed > 1 else 0
        reply = self._controller.estimate(
            method.round_in_progress.number,
            clients=routed,
            model_bytes=usual_bytes,
            upload_bytes=upload_bytes,
            busy=sorted(busy.keys() & routed),
            compute_s={c: s for c in routed if (s := forecasts[c].compute_s) is not None},
            relaxed=sorted(self._left_behind & routed.keys()),
            stagger=method.staggers and not streamed,
            relay=self.relaying.request(together, relays, summand_bytes),
        )
        estimates = reply.estimates if reply and method.uses_estimates else {}
        delays_s, costs = self._delays_s(reply), {}
        for client, forecast in forecasts.items():
            if client in estimates:
                s2c_s, c2s_s = estimates[client]
                s2c_s *= downloads[client] / usual_bytes
                forecast = replace(forecast, s2c_s=s2c_s, c2s_s=c2s_s)
            if streamed:  # Its transfers run beside its training.
                forecast = Forecast(compute_s=forecast.compute_s)
            left_s = _left_s(busy[client], forecast, now_s) if client in busy else 0.0
            forecasts[client] = replace(forecast, wait_s=left_s + delays_s.get(client, 0.0))
            if forecast.c2s_s is not None:
                down_s = (forecast.s2c_s or 0) / max(1, downloads[client])
                byte_s = down_s + forecast.c2s_s / upload_bytes
                costs[client] = forecast.compute_s or 0, byte_s
        # The codec goes by the direct times, or the speed of sums would turn it off, and them too.
        for client, (s2c_s, c2s_s) in (
            reply.relay.estimates.items() if reply and reply.relay else ()
        ):
            forecasts[client] = replace(forecasts[client], s2c_s=s2c_s, c2s_s=c2s_s)
        return forecasts, reply, costs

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
