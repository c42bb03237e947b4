"""Plans an exchange over trees, and forecasts it beside the direct one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from controller.core.correction import MAX_FACTOR, MAX_STEP, updated_factor
from controller.core.graph import Direction, Network, Path
from controller.core.relay.overlay import Hop, Overlay
from controller.core.relay.packing import MAX_TREES, pack
from controller.core.relay.pipeline import forwarded_s, loads, summed_s
from controller.core.schedulers.round_model import BUSY_SHARE
from controller.core.sharing import Fluid, wire_mbit
from sdn_protocol.messages import (
    EstimateReply,
    EstimateRequest,
    RelayPlan,
    RelayRequest,
    Tree,
)
from sdn_protocol.pieces import piece_bytes

# Trees must save this share of the direct exchange's time beyond compute, and of all of it.
LEAST_TRANSFER_GAIN, LEAST_GAIN = 0.15, 0.02
# More members than this would take too long to plan for, and go direct.
MAX_MEMBERS = 600
# Round trips between the server and the sites before the first piece moves.
ROUND_TRIPS = {Direction.S2C: 1, Direction.C2S: 2}
# A tree costs each site a call, so it carries at least this much.
LEAST_TREE_BYTES = 64 * 2**10
# About this share of a transfer crosses a hop that competes with background TCP.
HOP_SHARE = 1 / 3
# Trees that go unused are not measured, so at each such estimate their factors fall by this power.
FORGETTING = 0.99
# The forecast merges events that are this share of the longest lone transfer apart.
RESOLUTION = 0.05


@dataclass(frozen=True)
class _Trees:
    """One direction's trees, and when each client's part is done, before correction."""

    trees: list[Tree]
    hops: list[Hop]
    raw_s: dict[str, float]


class RelayPlanner:
    """Offers trees where they pay. It learns one correction factor for each direction."""

    def __init__(self, beta: float, factors: Mapping[Direction, float] | None = None) -> None:
        self.factors = dict(factors or {})
        self._beta = beta
        self._raw_s: dict[Direction, float] = {}  # of the latest plan

    def plan(
        self, network: Network, request: EstimateRequest, direct: EstimateReply
    ) -> RelayPlan | None:
        """The quickest exchange with trees in either direction or both, if it beats `direct`."""
        asked = request.relay
        if asked is None:
            return None
        exchange = _Exchange(network, request, asked, direct, self.factors)
        members = exchange.members
        if not 1 < len(members) <= MAX_MEMBERS or set(asked.relays).isdisjoint(members):
            return None
        down = exchange.trees(Direction.S2C, asked.download_bytes)
        up = exchange.trees(Direction.C2S, asked.summand_bytes)
        options = [(down, up), (down, None), (None, up)] if down and up else [(down, up)]
        plan = min((exchange.plan(*option) for option in options), key=lambda p: p.exchange_s)
        transfers_s = plan.direct_exchange_s - max(exchange.compute_s.values())
        least_s = max(LEAST_TRANSFER_GAIN * transfers_s, LEAST_GAIN * plan.direct_exchange_s)
        if plan.direct_exchange_s - plan.exchange_s < least_s:
            self.factors = {way: factor**FORGETTING for way, factor in self.factors.items()}
            return None
        used = (Direction.S2C, plan.download and down), (Direction.C2S, plan.upload and up)
        self._raw_s = {way: max(trees.raw_s.values()) for way, trees in used if trees}
        return plan

    def learn(self, measured_s: tuple[float, float]) -> None:
        """Take the latest plan's measured times. The first is weighed against the model's."""
        for direction, real_s in zip(Direction, measured_s, strict=True):
            if real_s > 0 and direction in self._raw_s:
                known = self.factors.get(direction, 1.0)
                seen = min(max(real_s / self._raw_s[direction], known / MAX_STEP), known * MAX_STEP)
                self.factors[direction] = min(updated_factor(known, seen, self._beta), MAX_FACTOR)


class _Exchange:
    """One request's members, and the fluid model of their transfers."""

    def __init__(
        self,
        network: Network,
        request: EstimateRequest,
        asked: RelayRequest,
        direct: EstimateReply,
        factors: Mapping[Direction, float],
    ) -> None:
        self._network = network
        self._request, self._direct, self._factors = request, direct, factors
        self._relays = set(asked.relays)
        wanted = set(asked.members).difference(request.busy)
        # A tree may move a member's path with the server, which all at its address share.
        taken = {request.server, *(ip for c, ip in request.clients.items() if c not in wanted)}
        self.members = [c for c in direct.paths if request.clients[c] not in taken]
        usual_s = request.usual_compute_s
        self.compute_s = {c: request.compute_s.get(c, usual_s) for c in self.members}

    def trees(self, direction: Direction, nbytes: int | None) -> _Trees | None:
        """Trees for `nbytes`, and their times if all the members start together."""
        if nbytes is None:
            return None
        mbit = wire_mbit(nbytes)
        paths = {c: getattr(self._direct.paths[c], direction) for c in self.members}
        overlay = Overlay(self._network, HOP_SHARE * mbit)
        hops = overlay.hops(direction, paths, self._relays, wire_mbit(piece_bytes(nbytes)))
        count = min(MAX_TREES, math.ceil(nbytes / LEAST_TREE_BYTES))
        shares = pack(hops, overlay.mbps, mbit, count)
        trees = [
            Tree(share=share, parents={hop.child: hop.parent for hop in tree})
            for tree, share in shares.items()
        ]
        used = {(hop.parent, hop.child): hop for tree in shares for hop in tree}
        begin_s = ROUND_TRIPS[direction] * max(hop.rtt_s for hop in hops if hop.parent is None)
        flows = [(used[edge], share * mbit, begin_s) for edge, share in loads(trees).items()]
        sent_s = {
            (h.parent, h.child): s for h, s in self._sent_s(overlay, direction, flows).items()
        }
        delay_s = {edge: hop.delay_s for edge, hop in used.items()}
        if direction is Direction.S2C:
            raw_s = forwarded_s(trees, sent_s, delay_s)
        else:
            raw_s = dict.fromkeys(self.members, summed_s(trees, sent_s, delay_s))
        return _Trees(trees, list(used.values()), raw_s)

    def plan(self, down: _Trees | None, up: _Trees | None) -> RelayPlan:
        """The exchange with these trees, and direct transfers in a direction that has none."""
        direct, members = self._direct, self.members
        direct_s = max(
            direct.start_s.get(c, 0.0) + sum(direct.estimates[c]) + self.compute_s[c]
            for c in members
        )
        down_s = self._times_s(Direction.S2C, down, dict.fromkeys(members, 0.0))
        ready_s = {c: down_s[c] + self.compute_s[c] for c in members}
        up_s = self._times_s(Direction.C2S, up, ready_s)
        exchange_s = max(ready_s[c] + up_s[c] for c in members)
        return RelayPlan(
            download=down.trees if down else [],
            upload=up.trees if up else [],
            estimates={c: (down_s[c], up_s[c]) for c in members},
            download_s=max(down_s.values()),
            upload_s=exchange_s - max(ready_s.values()),
            exchange_s=exchange_s,
            direct_exchange_s=direct_s,
            paths=[(*pair, path) for pair, path in self._paths(down, up).items()],
        )

    def _times_s(
        self, direction: Direction, trees: _Trees | None, start_s: Mapping[str, float]
    ) -> dict[str, float]:
        """Each member's time on `trees`, or else direct, which is at least as long as staggered."""
        if trees:
            return {c: s * self._factors.get(direction, 1.0) for c, s in trees.raw_s.items()}
        mbit, direct = self._direct_mbit(direction), self._direct
        overlay = Overlay(self._network, mbit)
        flows = [(self._direct_hop(overlay, direction, c), mbit, start_s[c]) for c in self.members]
        way = list(Direction).index(direction)
        return {
            hop.child: max(sent_s - start_s[hop.child], direct.estimates[hop.child][way])
            for hop, sent_s in self._sent_s(overlay, direction, flows).items()
        }

    def _direct_mbit(self, direction: Direction) -> float:
        upload_bytes = self._request.upload_bytes if direction is Direction.C2S else None
        return wire_mbit(upload_bytes or self._request.model_bytes)

    def _direct_hop(self, overlay: Overlay, direction: Direction, client: str) -> Hop:
        return overlay.hop(None, client, getattr(self._direct.paths[client], direction))

    def _sent_s(
        self, overlay: Overlay, direction: Direction, flows: list[tuple[Hop, float, float]]
    ) -> dict[Hop, float]:
        """When each hop has sent its megabits, from its start, beside the other clients' tasks."""
        longest_s = max(mbit / hop.mbps for hop, mbit, _ in flows)
        fluid: Fluid[Hop] = Fluid(overlay.pipes, resolution_s=RESOLUTION * longest_s)
        left_mbit = BUSY_SHARE * self._direct_mbit(direction)
        others = (c for c in self._direct.paths if c not in self.compute_s)
        beside = [(self._direct_hop(overlay, direction, c), left_mbit, 0.0) for c in others]
        for hop, mbit, start_s in flows + beside:
            fluid.start(hop, hop.links, mbit, start_s + hop.startup_s(mbit))
        sent_s: dict[Hop, float] = {}
        while ended := fluid.advance():
            sent_s |= dict.fromkeys(ended, fluid.now)
        return {
            hop: max(sent_s[hop], start_s + hop.startup_s(mbit) + mbit / hop.mbps)
            for hop, mbit, start_s in flows
        }

    def _paths(self, down: _Trees | None, up: _Trees | None) -> dict[tuple[str, str], Path]:
        server, clients = self._request.server, self._request.clients
        paths = {}
        for step, trees in ((1, down), (-1, up)):
            for hop in trees.hops if trees else ():
                src, dst = (clients[hop.parent] if hop.parent else server, clients[hop.child])[
                    ::step
                ]
                if src != dst:
                    paths[src, dst] = hop.path
        return paths
