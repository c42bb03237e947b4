"""A network on a virtual clock, with the real controller core on top of it."""

import heapq
import math
import random
from collections.abc import Hashable
from itertools import pairwise

import networkx as nx

from controller.config import ControllerConfig
from controller.core.links import WEIGHTS, LinkStore
from controller.core.planner import Planner
from controller.core.sharing import LOCAL_MBPS, Fluid, startup_s, wire_mbit
from hybridflow_utils.errors import InputError
from mininet_topos import traffic
from mininet_topos.config import NetworkConfig
from mininet_topos.topology import Layout
from netsim.link import SimLink
from sdn_protocol.client import ControllerError
from sdn_protocol.messages import EstimateReply, EstimateRequest, Paths, ReportRequest, Snapshot

# Polls after which the link store holds nothing but samples of a link's present state.
SETTLING_POLLS = len(WEIGHTS) + 2


class SimNetwork:
    """Carries transfers, and answers as a controller that has seen only counters and probes."""

    def __init__(
        self,
        layout: Layout,
        network_config: NetworkConfig,
        controller_config: ControllerConfig,
        seed: int,
        start_s: float = 0.0,
    ) -> None:
        self._layout = layout
        self._mtu, self._unevenness = network_config.mtu, network_config.unevenness
        self._seed, self._round = seed, 0
        self._clients = {host.name: host for host in layout.clients}
        self._hosts = {host.ip: host.switch for host in (layout.server, *layout.clients)}
        self._planner = Planner(controller_config)
        self._store = LinkStore(controller_config)
        self._installed: dict[str, Paths] = {}

        self._interval_s = controller_config.poll_interval_s
        self._start_s, self._next_poll = start_s, -SETTLING_POLLS
        warm_s = self._poll_time(self._next_poll)
        self._steps = list(traffic.schedule(network_config, layout, seed).values())
        queue, tcp = network_config.queue_packets, network_config.background.protocol == "tcp"
        self._wires = [
            SimLink(*ends, link.capacity_mbps, link.latency_ms / 1e3, queue, tcp, warm_s)
            for ends, link in layout.links.items()
        ]
        self._index = {link: index for index, link in enumerate(layout.load)}
        self._fluid: Fluid[Hashable] = Fluid((wire.pipe() for wire in self._wires), warm_s)
        self._changes = [(-math.inf, i, next(steps)[1]) for i, steps in enumerate(self._steps)]
        self._uncounted: dict[Hashable, tuple[list[int], float]] = {}
        self._unsettled: dict[int, int] = {}
        for link in layout.load:
            self._store.add(*link)
        self.advance(start_s)

    @property
    def now(self) -> float:
        """The virtual time, in seconds."""
        return self._fluid.now

    def snapshot(self) -> Snapshot:
        """The controller's view, as of its last poll."""
        return Snapshot(links=self._store.links(), hosts=self._hosts)

    def estimate(self, request: EstimateRequest) -> EstimateReply:
        """Plan on that view and install the paths. No virtual time passes."""
        reply = self._planner.estimate(self.snapshot(), request)
        self._planner.commit(reply)
        self._round = request.round
        self._installed |= {request.clients[client]: paths for client, paths in reply.paths.items()}
        return reply

    def report(self, request: ReportRequest) -> None:
        """Hand measured times to the planner; a refusal is raised as a live one is."""
        try:
            self._planner.report(request)
        except InputError as error:
            raise ControllerError(str(error)) from error

    def send(self, key: Hashable, client: str, direction: str, nbytes: int) -> None:
        """Start a transfer now, `s2c` or `c2s`. It keeps the path that it starts on.

        `key` names it in the result of `advance`, and differs from those of transfers under way.
        """
        links = [self._index[link] for link in pairwise(self._path(client, direction))]
        mbit = wire_mbit(nbytes, self._mtu)
        rtt_s = 2 * sum(self._wires[link].latency_s for link in links)
        rate = min((self._wires[link].pipe().share_mbps(1) for link in links), default=LOCAL_MBPS)
        # Every method, and a resumed run, meets the same luck in a round.
        luck = random.Random(f"{self._seed}/{self._round}/{client}/{direction}")
        weight = luck.lognormvariate(0, self._unevenness)
        self._fluid.start(key, links, mbit, self.now + startup_s(mbit, rtt_s, rate), weight)
        self._uncounted[key] = links, mbit
        self._crowd(links, 1)

    def advance(self, until_s: float) -> list[Hashable]:
        """Run to `until_s` or until transfers end, whichever is first, and return their keys."""
        if until_s == math.inf and not self._uncounted:
            return []
        while True:
            while self._changes and self._changes[0][0] <= self.now:
                self._change_background()
            if self._poll_time(self._next_poll) <= self.now:
                self._poll()
            if self.now >= until_s:
                return []
            change_s = self._changes[0][0] if self._changes else math.inf
            if ended := self._fluid.advance(
                min(until_s, change_s, self._poll_time(self._next_poll))
            ):
                for key in ended:
                    self._count(key, 0.0)
                    self._crowd(self._uncounted.pop(key)[0], -1)
                return ended

    def _path(self, client: str, direction: str) -> tuple[int, ...]:
        host = self._clients[client]
        if host.ip not in self._installed:
            path = tuple(
                nx.shortest_path(self._layout.graph, self._layout.server.switch, host.switch)
            )
            self._installed[host.ip] = Paths(s2c=path, c2s=path[::-1])
        return getattr(self._installed[host.ip], direction)

    def _poll_time(self, poll: int) -> float:
        return self._start_s + poll * self._interval_s

    def _change_background(self) -> None:
        _, link, rate_mbps = self._changes[0]
        next_s, next_mbps = next(self._steps[link])
        heapq.heapreplace(self._changes, (next_s, link, next_mbps))
        self._wake(link)
        self._wires[link].offer(rate_mbps, self.now)
        self._fluid.reshape(link, self._wires[link].pipe())

    def _crowd(self, links: list[int], transfers: int) -> None:
        """Add to the transfers on `links`, whose number sets what UDP loses there."""
        for link in links:
            wire = self._wires[link]
            wire.transfers += transfers
            if not wire.tcp:
                self._fluid.reshape(link, wire.pipe())

    def _count(self, key: Hashable, left_mbit: float) -> None:
        """Add what a transfer has sent since it was last counted to the counters on its path."""
        links, before_mbit = self._uncounted[key]
        self._uncounted[key] = links, left_mbit
        for link in links:
            self._wake(link)
            self._wires[link].training_mbit += before_mbit - left_mbit

    def _wake(self, link: int) -> None:
        """Have a link read at the coming polls.

        A link that stays as it is would give the same sample at every poll, so it is left unread.
        When it changes, one reading as of the last poll stands for all that were skipped.
        """
        if link not in self._unsettled and self._next_poll > -SETTLING_POLLS:
            self._wires[link].read_into(self._store, self._poll_time(self._next_poll - 1))
        self._unsettled[link] = self._next_poll + SETTLING_POLLS

    def _poll(self) -> None:
        for key, left_mbit in self._fluid.left_mbit().items():
            self._count(key, left_mbit)
        for link in self._unsettled:
            self._wires[link].read_into(self._store, self.now)
        self._next_poll += 1
        self._unsettled = {
            link: end for link, end in self._unsettled.items() if end > self._next_poll
        }
