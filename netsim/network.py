"""A network on a virtual clock, with the real controller core on top of it."""

import heapq
import math
import random
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise

import networkx as nx

from controller.config import ControllerConfig
from controller.core.links import WEIGHTS, LinkStore
from controller.core.planner import Planner
from controller.core.sharing import (
    HOST_DELAY_S,
    LOCAL_MBPS,
    Fluid,
    forwarding_s,
    short_weight,
    startup_s,
    wire_mbit,
)
from hybridflow_utils.errors import InputError
from mininet_topos import traffic
from mininet_topos.config import NetworkConfig
from mininet_topos.events import Timeline
from mininet_topos.links import Ends
from mininet_topos.topology import Host, Layout
from netsim.link import SimLink, Transfer
from netsim.relay import HopKey, Relayed
from sdn_protocol.client import ControllerError
from sdn_protocol.messages import (
    EstimateReply,
    EstimateRequest,
    Paths,
    ReportRequest,
    Snapshot,
    Tree,
)

# Polls after which the link store holds nothing but samples of a link's present state.
SETTLING_POLLS = len(WEIGHTS) + 2
# What a live controller takes to plan and install one path.
PATH_S = 0.0006


def planning_s(reply: EstimateReply) -> float:
    """How long the server waits for this reply: two paths for each client, and the trees' hops."""
    return PATH_S * (2 * len(reply.paths) + (len(reply.relay.paths) if reply.relay else 0))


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
        self._installed: dict[tuple[str, str], tuple[int, ...]] = {}  # by the two addresses
        self._relayed: list[Relayed] = []
        #: Relayed downloads whose rest had to go direct.
        self.fallbacks = 0
        #: Lets an estimate's seconds pass. Whoever takes the results of `advance` sets it.
        self.spend: Callable[[float], object] = lambda seconds: None

        self._interval_s = controller_config.poll_interval_s
        self._start_s, self._next_poll = start_s, -SETTLING_POLLS
        warm_s = self._poll_time(self._next_poll)
        self._steps = list(traffic.schedule(network_config, layout, seed).values())
        queue, tcp = network_config.queue_packets, network_config.background.protocol == "tcp"
        self._tcp_queue_mbit = queue * self._mtu * 8e-6 if tcp else 0.0
        catch_up_s = self._interval_s if tcp and network_config.background.catch_up else None
        self._wires = [
            SimLink(
                *ends, link.capacity_mbps, link.latency_ms / 1e3, queue, tcp, warm_s, catch_up_s
            )
            for ends, link in layout.links.items()
        ]
        self._index = {link: index for index, link in enumerate(layout.load)}
        self._fluid: Fluid[Hashable] = Fluid((wire.pipe() for wire in self._wires), warm_s)
        self._changes = [(-math.inf, i, next(steps)[1]) for i, steps in enumerate(self._steps)]
        self._capacities = Timeline(layout.changes)
        self._down: set[Ends] = set()
        self._transfers: dict[Hashable, Transfer] = {}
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
        """Plan on that view and install the paths."""
        reply = self._planner.estimate(self.snapshot(), request)
        self._planner.commit(reply)
        self._round = request.round
        for client, paths in reply.paths.items():
            self._install(request.clients[client], paths)
        if reply.relay:
            self._installed |= {(src, dst): path for src, dst, path in reply.relay.paths}
        self.spend(planning_s(reply))
        return reply

    def report(self, request: ReportRequest) -> None:
        """Hand measured times to the planner; a refusal is raised as a live one is."""
        try:
            self._planner.report(request)
        except InputError as error:
            raise ControllerError(str(error)) from error

    def send(
        self, key: Hashable, client: str, direction: str, nbytes: int, unused_s: float = math.inf
    ) -> None:
        """Start a transfer now, `s2c` or `c2s`. It keeps its path unless a link on it fails.

        `key` names it in the result of `advance`, and differs from those of transfers under way.
        """
        self._start(key, None, client, direction, wire_mbit(nbytes, self._mtu), 0, unused_s)

    def send_down(
        self,
        keys: Mapping[str, Hashable],
        trees: Sequence[Tree],
        nbytes: int,
        patience_s: float = math.inf,
    ) -> None:
        """Start a download on trees over the clients in `keys`. Each key ends on its own.

        After `patience_s`, or once a client that feeds others is cancelled, the rest goes direct.
        """
        relayed = Relayed("s2c", dict(keys.items()), trees, nbytes, self._mtu)
        relayed.deadline_s = self.now + patience_s
        self._relay(relayed, self._longest_rtt_s(keys))

    def send_up(self, key: Hashable, trees: Sequence[Tree], nbytes: int) -> None:
        """Order the sum of summands that are all ready. `key` ends when the server has it."""
        order_s = HOST_DELAY_S + self._longest_rtt_s(trees[0].parents) / 2
        self._relay(Relayed("c2s", {None: key}, trees, nbytes, self._mtu), order_s)

    def cancel(self, key: Hashable) -> None:
        """End a transfer early, if it is under way."""
        self._stop([key])
        for relayed in self._relayed.copy():
            if relayed.drop(key):
                self._fall_back(relayed)

    def advance(self, until_s: float) -> list[Hashable]:
        """Run to `until_s` or until transfers end, whichever is first, and return their keys."""
        while True:
            stop_s = min([until_s, *(relayed.next_s for relayed in self._relayed)])
            carried = self._carry(stop_s)
            ended = [key for key in carried if not isinstance(key, HopKey)]
            for relayed in self._relayed.copy():
                ended += relayed.update(carried, self.now)
                if not relayed.keys or self.now >= relayed.deadline_s:
                    self._fall_back(relayed)
            if ended or self.now >= until_s or not (carried or stop_s < until_s):
                return ended

    def _start(
        self,
        key: Hashable,
        parent: str | None,
        client: str,
        direction: str,
        mbit: float,
        delay_s: float = 0.0,
        unused_s: float = math.inf,
    ) -> Transfer:
        """Start a transfer between a client and its parent, which is None for the server."""
        # Every method, and a resumed run, meets the same luck in a round.
        luck = random.Random(f"{self._seed}/{self._round}/{client}/{direction}{parent or ''}")
        weight = luck.lognormvariate(0, self._unevenness)
        if self._tcp_queue_mbit:
            weight *= short_weight(mbit, self._tcp_queue_mbit)
        upper, lower = (
            self._clients[parent] if parent else self._layout.server,
            self._clients[client],
        )
        src, dst = (upper, lower) if direction == "s2c" else (lower, upper)
        transfer = self._transfers[key] = Transfer(src, dst, mbit, weight, self.now)
        self._route(transfer, unused_s)
        transfer.start_s += delay_s
        if not transfer.stalled:
            self._fluid.start(key, transfer.links, mbit, transfer.start_s, weight)
        return transfer

    def _stop(self, keys: Sequence[Hashable]) -> dict[Hashable, float]:
        """End those of these transfers that are under way, and return what they had left."""
        if self._transfers.keys().isdisjoint(keys):
            return {}
        self._count_all()
        stopped = {key: self._transfers.pop(key) for key in keys if key in self._transfers}
        for transfer in stopped.values():
            self._crowd(transfer.links, -1)
        self._restart_fluid()
        return {key: transfer.left_mbit for key, transfer in stopped.items()}

    def _relay(self, relayed: Relayed, delay_s: float) -> None:
        for key, mbit in relayed.hops.items():
            hop = self._start(key, *key.edge, relayed.direction, mbit, delay_s)
            relayed.delay_s[key.edge] = forwarding_s(relayed.piece_mbit, hop.rtt_s, hop.alone_mbps)
        self._relayed.append(relayed)

    def _fall_back(self, relayed: Relayed) -> None:
        """Leave the trees. Clients that still wait get direct what the slowest hop had left."""
        self._relayed.remove(relayed)
        left = self._stop(list(relayed.hops))
        share = max((left.get(key, 0.0) / mbit for key, mbit in relayed.hops.items()))
        self.fallbacks += bool(relayed.keys)
        for client, key in relayed.keys.items():
            assert client is not None
            self._start(key, None, client, "s2c", max(share * relayed.mbit, 1e-6))

    def _carry(self, until_s: float) -> list[Hashable]:
        """As `advance`, for plain transfers and the hops of relayed ones."""
        while until_s < math.inf or self._can_end():
            while self._changes and self._changes[0][0] <= self.now:
                self._change_background()
            if capacities := self._capacities.due(self.now):
                self._change_capacities(capacities)
            if self._poll_time(self._next_poll) <= self.now:
                self._poll()
            if self.now >= until_s:
                break
            change_s = self._changes[0][0] if self._changes else math.inf
            if ended := self._fluid.advance(
                min(until_s, change_s, self._capacities.next_s, self._poll_time(self._next_poll))
            ):
                for key in ended:
                    self._count(key, 0.0)
                    self._crowd(self._transfers.pop(key).links, -1)
                return ended
        return []

    def _can_end(self) -> bool:
        may_mend = self._capacities.next_s < math.inf
        return any(may_mend or not transfer.stalled for transfer in self._transfers.values())

    def _route(self, transfer: Transfer, unused_s: float = math.inf) -> None:
        """Put a transfer on its path, in slow start. With no path it stalls."""
        self._crowd(transfer.links, -1)
        path = self._path(transfer.src, transfer.dst)
        transfer.stalled = path is None
        transfer.links = [self._index[link] for link in pairwise(path or ())]
        rtt_s = transfer.rtt_s = self._rtt_s(path or ())
        rates = (self._wires[link].pipe().share_mbps(1) for link in transfer.links)
        rate = transfer.alone_mbps = min(rates, default=LOCAL_MBPS)
        transfer.start_s = self.now + startup_s(transfer.left_mbit, rtt_s, rate, unused_s)
        self._crowd(transfer.links, 1)

    def _rtt_s(self, path: Sequence[int]) -> float:
        wires, index = self._wires, self._index
        there_s = sum(wires[index[a, b]].latency_s for a, b in pairwise(path))
        return there_s + sum(wires[index[b, a]].latency_s for a, b in pairwise(path))

    def _longest_rtt_s(self, clients: Iterable[str]) -> float:
        server = self._layout.server
        return max(self._rtt_s(self._path(server, self._clients[c]) or ()) for c in clients)

    def _install(self, address: str, paths: Paths) -> None:
        server = self._layout.server.ip
        self._installed |= {(server, address): paths.s2c, (address, server): paths.c2s}

    def _path(self, src: Host, dst: Host) -> tuple[int, ...] | None:
        """The installed path while it is whole, or else that of fewest hops."""
        path = self._installed.get((src.ip, dst.ip))
        if path and self._down.isdisjoint(pairwise(path)):
            return path
        graph = nx.restricted_view(self._layout.graph, [], self._down)
        step = -1 if dst is self._layout.server else 1
        try:
            return tuple(nx.shortest_path(graph, *(src.switch, dst.switch)[::step]))[::step]
        except nx.NetworkXNoPath:
            return None

    def _change_capacities(self, capacities: dict[Ends, float]) -> None:
        """The controller hears of a failure from the ports, and of a new capacity from nobody."""
        before = self._down.copy()
        for ends, mbps in capacities.items():
            link = self._index[ends]
            self._wake(link)
            if mbps:
                self._down.discard(ends)
                self._store.add(*ends)
                self._wires[link].resize(mbps, self.now)
                self._fluid.reshape(link, self._wires[link].pipe())
            else:
                self._down.add(ends)
                self._store.remove(*ends)
        if self._down != before:
            self._repair()

    def _repair(self) -> None:
        """Have the planner mend the paths, and move the transfers that have lost theirs."""
        for client, paths in self._planner.repair(self.snapshot()).items():
            if paths and client in self._clients:
                self._install(self._clients[client].ip, paths)
        self._count_all()
        down = {self._index[ends] for ends in self._down}
        for transfer in self._transfers.values():
            if transfer.stalled or not down.isdisjoint(transfer.links):
                self._route(transfer)
        self._restart_fluid()

    def _restart_fluid(self) -> None:
        """Carry on with what is left of each transfer, as last counted."""
        self._fluid = Fluid((wire.pipe() for wire in self._wires), self.now)
        for key, one in self._transfers.items():
            if not one.stalled:
                start_s = max(one.start_s, self.now)
                self._fluid.start(key, one.links, one.left_mbit, start_s, one.weight)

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
        transfer = self._transfers[key]
        for link in transfer.links:
            self._wake(link)
            self._wires[link].training_mbit += transfer.left_mbit - left_mbit
        transfer.left_mbit = left_mbit

    def _count_all(self) -> None:
        for key, left_mbit in self._fluid.left_mbit().items():
            self._count(key, left_mbit)

    def _wake(self, link: int) -> None:
        """Have a link read at the coming polls.

        A link that stays as it is would give the same sample at every poll, so it is left unread.
        When it changes, one reading as of the last poll stands for all that were skipped.
        """
        if link not in self._unsettled and self._next_poll > -SETTLING_POLLS:
            self._wires[link].read_into(self._store, self._poll_time(self._next_poll - 1))
        self._unsettled[link] = self._next_poll + SETTLING_POLLS

    def _poll(self) -> None:
        self._count_all()
        for link in self._unsettled:
            wire = self._wires[link]
            backlog_mbit = wire.backlog_mbit
            wire.read_into(self._store, self.now)
            if backlog_mbit or wire.backlog_mbit:
                self._fluid.reshape(link, wire.pipe())
                self._wake(link)
        self._next_poll += 1
        self._unsettled = {
            link: end for link, end in self._unsettled.items() if end > self._next_poll
        }
