"""Answers estimates and learns from reports: the one caller of the scheduler."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field, ValidationError

from controller.config import ControllerConfig
from controller.core.correction import Corrections, Factor, SavedFactors, estimate_s, ratio
from controller.core.graph import Direction, Network, Path
from controller.core.links import Link
from controller.core.relay.planner import RelayPlanner
from controller.core.schedulers import SCHEDULERS
from controller.core.schedulers.base import Assignment, Job, Problem, Route, Scheduler
from controller.core.schedulers.greedy import Greedy
from controller.core.schedulers.tuned import Tuned
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import Settings, canonical, resolve
from sdn_protocol.messages import (
    MAX_CLIENTS,
    MAX_SECONDS,
    EstimateReply,
    EstimateRequest,
    Paths,
    RelayPlan,
    ReportRequest,
    Size,
    Snapshot,
    describe,
)

log = logging.getLogger(__name__)

PLANS_KEPT = 4
# A link whose capacity changes by this factor voids what was learnt on the paths across it.
CAPACITY_CHANGE = 1.5
SHORTEST_ESTIMATE_S = 1e-6


class _Plan(Settings):
    """What one estimate gave one client."""

    round: int
    address: str
    nbytes: tuple[Size, Size]
    assignment: Assignment
    intact: bool = Field(True, description="False once a link under it failed or changed capacity")

    @property
    def paths(self) -> Paths:
        return Paths(s2c=self.assignment.s2c.path, c2s=self.assignment.c2s.path)

    def raw_s(self, nbytes: tuple[int, int]) -> Iterator[tuple[Direction, Path, float]]:
        """Each path's raw time for a transfer of another size than it was planned for."""
        for i, (direction, route) in enumerate(self.routes()):
            yield direction, route.path, route.raw_s * (nbytes[i] / self.nbytes[i])

    def routes(self) -> Iterator[tuple[Direction, Route]]:
        return zip(Direction, (self.assignment.s2c, self.assignment.c2s), strict=True)


class _State(Settings):
    scheduler: str
    factors: list[SavedFactors]
    plans: dict[str, Annotated[list[_Plan], Field(min_length=1)]]
    relay_factors: dict[Direction, Factor] = Field({})
    scatter: dict[Direction, Annotated[float, Field(ge=0, le=100)]] = Field({})


class Planner:
    """Keeps each client's last few plans, so that a late measurement finds the one it is about.

    Its methods may run in any thread, one at a time.
    """

    def __init__(self, config: ControllerConfig) -> None:
        self._name = canonical(config.scheduler, SCHEDULERS, "scheduler")
        kind = resolve(self._name, SCHEDULERS, "scheduler")
        if not (isinstance(kind, type) and issubclass(kind, Scheduler)):
            raise InputError(f"scheduler '{self._name}' is not a class with a schedule method")
        self._scheduler = kind()
        self._beta = config.beta
        self._corrections = Corrections(config.beta)
        self._relay = RelayPlanner(config.beta)
        self._plans: dict[str, list[_Plan]] = {}
        self._proposed: dict[str, _Plan] = {}
        self._capacities_mbps: dict[Link, float] = {}

    def estimate(self, snapshot: Snapshot, request: EstimateRequest) -> EstimateReply:
        """Choose paths and predict times. They count once the reply is given to `commit`."""
        self._note_capacities(snapshot)
        hosts = snapshot.hosts
        plans: dict[str, _Plan] = {}
        proposed: dict[str, _Plan] = {}
        if request.server in hosts:
            network = Network(snapshot.links, hosts[request.server])
            switches = {
                client: hosts[address]
                for client, address in request.clients.items()
                if address in hosts and network.reaches(hosts[address])
            }
            plans = self._in_flight(
                network, {c: switches[c] for c in request.busy if c in switches}
            )
            idle = {client: switch for client, switch in switches.items() if client not in plans}
            proposed = self._propose(network, request, idle, plans)
        self._proposed = proposed
        plans |= proposed
        reply = EstimateReply(
            round=request.round,
            estimates={
                c: self._corrected(c, plans[c], request) for c in request.clients if c in plans
            },
            paths={c: plans[c].paths for c in request.clients if c in plans},
            unreachable=[client for client in request.clients if client not in plans],
            start_s={
                client: min(plan.assignment.start_s, MAX_SECONDS)
                for client, plan in proposed.items()
                if request.stagger
            },
        )
        if proposed and (relay := self._relay.plan(network, request, reply)):
            return self._with_relay(reply, relay, request.server)
        return reply

    def commit(self, reply: EstimateReply) -> None:
        """Note that the paths in `reply`, the latest estimate or a part of it, are installed."""
        proposed, self._proposed = self._proposed, {}
        for client, plan in proposed.items():
            if reply.paths.get(client) != plan.paths:
                continue
            earlier = [old for old in self._plans.pop(client, []) if old.round < plan.round]
            self._plans[client] = [*earlier, plan][-PLANS_KEPT:]
            _explain(client, plan)
        while len(self._plans) > MAX_CLIENTS:
            self.forget(next(iter(self._plans)))

    def report(self, request: ReportRequest) -> None:
        """Learn from measured times. A time of 0, or one on a path that broke, is ignored."""
        if unknown := request.sizes.keys() - request.measurements.keys():
            raise InputError(f"sizes names {min(unknown)!r}, which is not in measurements")
        ratios = []
        for client, times in request.measurements.items():
            kept = self._plans.get(client, [])
            plan = next((plan for plan in reversed(kept) if plan.round <= request.round), None)
            if plan is None and len(kept) < PLANS_KEPT:
                raise InputError(f"{client!r} had been given no path by round {request.round}")
            if plan is None or not plan.intact:
                continue
            sent = request.sizes.get(client, plan.nbytes)
            for real_s, (direction, path, raw_s) in zip(times, plan.raw_s(sent), strict=True):
                if real_s > 0:
                    ratios.append((client, direction, path, ratio(real_s, raw_s)))
        self._corrections.learn(ratios)
        self._relay.learn(request.relayed_s)

    def repair(self, snapshot: Snapshot) -> dict[str, Paths | None]:
        """Replace each path that crosses a link that is gone; None for a client that is cut off."""
        current = {client: plans[-1] for client, plans in self._plans.items()}
        repaired: dict[str, Paths | None] = {}
        for server in sorted({plan.assignment.s2c.path[0] for plan in current.values()}):
            network = Network(snapshot.links, server)
            served = {c: p for c, p in current.items() if p.assignment.s2c.path[0] == server}
            repaired |= self._reroute(network, served)
        return repaired

    def forget(self, client: str) -> None:
        """Drop all that is kept about a client."""
        self._plans.pop(client, None)
        self._corrections.forget(client)

    def state(self) -> dict[str, Any]:
        """The factors and plans, as JSON can hold them."""
        state = _State(
            scheduler=self._name,
            factors=self._corrections.saved(),
            plans=self._plans,
            relay_factors=self._relay.factors,
            scatter=self._corrections.scatter,
        )
        return state.model_dump(mode="json")

    def restore(self, state: object) -> None:
        """Go on from `state()`. What was learned about another scheduler's times is left out."""
        try:
            saved = _State.model_validate(state)
        except ValidationError as error:
            raise InputError(f"saved planner state: {describe(error)}") from error
        same = saved.scheduler == self._name
        self._corrections = Corrections(
            self._beta, *((saved.factors, saved.scatter) if same else ())
        )
        self._relay = RelayPlanner(self._beta, saved.relay_factors)
        self._plans = {
            client: [plan if same else plan.model_copy(update={"intact": False}) for plan in plans]
            for client, plans in saved.plans.items()
        }

    def _with_relay(self, reply: EstimateReply, relay: RelayPlan, server: str) -> EstimateReply:
        """Switches match on addresses, so a hop with the server is also the direct path."""
        hops = {(src, dst): path for src, dst, path in relay.paths}
        for client, plan in self._proposed.items():
            pairs = (server, plan.address), (plan.address, server)
            s2c, c2s = (
                replace(route, path=hops[pair], why="a tree's hop") if pair in hops else route
                for pair, (_, route) in zip(pairs, plan.routes(), strict=True)
            )
            moved = replace(plan.assignment, s2c=s2c, c2s=c2s)
            self._proposed[client] = plan.model_copy(update={"assignment": moved})
        paths = reply.paths | {client: plan.paths for client, plan in self._proposed.items()}
        return reply.model_copy(update={"relay": relay, "paths": paths})

    def _note_capacities(self, snapshot: Snapshot) -> None:
        """Drop the factors that made up for a wrong capacity, or the error would count twice."""
        before = self._capacities_mbps
        self._capacities_mbps = {(x.src, x.dst): x.capacity_mbps for x in snapshot.links}
        changed = {
            link
            for link, mbps in self._capacities_mbps.items()
            if not 1 / CAPACITY_CHANGE < mbps / before.get(link, mbps) < CAPACITY_CHANGE
        }
        for client, plans in self._plans.items() if changed else ():
            for i, plan in enumerate(plans):
                for direction, route in plan.routes():
                    if not changed.isdisjoint(pairwise(route.path)):
                        plans[i] = plan.model_copy(update={"intact": False})
                        self._corrections.forget(client, [direction])
        if changed:
            self._corrections.aggregate()

    def _in_flight(self, network: Network, switches: Mapping[str, int]) -> dict[str, _Plan]:
        """These clients' latest plans, where their paths still hold."""
        latest = {client: kept[-1] for client in switches if (kept := self._plans.get(client))}
        return {
            client: plan
            for client, plan in latest.items()
            if not _fault(network, switches[client], plan.assignment)
        }

    def _propose(
        self,
        network: Network,
        request: EstimateRequest,
        switches: Mapping[str, int],
        busy: Mapping[str, _Plan],
    ) -> dict[str, _Plan]:
        """Plans for idle clients. Switches match on addresses, so each has one pair of paths."""
        nbytes = _sizes(request)
        hosts = {request.clients[client]: plan.assignment for client, plan in busy.items()}
        firsts = {request.clients[client]: client for client in reversed(list(switches))}
        routed = {client for address, client in firsts.items() if address not in hosts}
        usual_s = request.usual_compute_s
        relaxed = set(request.relaxed)
        problem = Problem(
            network=network,
            jobs=tuple(
                Job(client, switch, request.compute_s.get(client, usual_s), client in relaxed)
                for client, switch in switches.items()
                if client in routed
            ),
            nbytes=dict(zip(Direction, nbytes, strict=True)),
            busy=tuple(plan.paths for plan in busy.values()),
            stagger=request.stagger,
            factor=self._corrections.factor,
        )
        assignments = self._scheduler.schedule(problem) if problem.jobs else {}
        for job in problem.jobs:
            if fault := _fault(network, job.switch, assignments.get(job.client)):
                raise InputError(f"scheduler '{self._name}' gave {job.client!r} {fault}")
            hosts[request.clients[job.client]] = assignments[job.client]
        per_address = Counter(request.clients[client] for client in switches)
        return {
            client: _Plan(
                round=request.round,
                address=address,
                nbytes=nbytes,
                assignment=_shared(hosts[address], per_address[address]),
            )
            for client in switches
            for address in [request.clients[client]]
        }

    def _corrected(self, client: str, plan: _Plan, request: EstimateRequest) -> tuple[float, float]:
        known = self._corrections
        factor = known.pooled_factor if isinstance(self._scheduler, Tuned) else known.factor
        s2c, c2s = (
            estimate_s(raw_s, factor(client, direction, path))
            for direction, path, raw_s in plan.raw_s(_sizes(request))
        )
        return _bounded(s2c), _bounded(c2s)

    def _reroute(self, network: Network, plans: Mapping[str, _Plan]) -> dict[str, Paths | None]:
        """Greedy repairs the paths, whatever the scheduler: it is quick and moves nobody else."""
        installed = {plan.address: plan for plan in plans.values()}
        broken = {
            address: plan
            for address, plan in installed.items()
            if not all(network.carries(route.path) for _, route in plan.routes())
        }
        if not broken:
            return {}
        jobs = (Job(host, plan.paths.c2s[0], 0.0, False) for host, plan in broken.items())
        fresh = Greedy().schedule(
            Problem(
                network=network,
                jobs=tuple(job for job in jobs if network.reaches(job.switch)),
                nbytes=dict.fromkeys(Direction, 1),
                busy=tuple(plan.paths for host, plan in installed.items() if host not in broken),
                stagger=False,
                factor=lambda *_: 1.0,
            )
        )
        repaired: dict[str, Paths | None] = {}
        for client, plan in plans.items():
            if plan.address not in broken:
                continue
            plan, repaired[client] = plan.model_copy(update={"intact": False}), None
            if detour := fresh.get(plan.address):
                s2c, c2s = (
                    route
                    if network.carries(route.path)
                    else Route(getattr(detour, direction).path, route.raw_s, "a link failed")
                    for direction, route in broken[plan.address].routes()
                )
                plan = plan.model_copy(update={"assignment": Assignment(s2c, c2s)})
                repaired[client] = plan.paths
                _explain(client, plan)
            self._plans[client] = [*self._plans[client][:-1], plan]
        return repaired


def _shared(assignment: Assignment, clients: int) -> Assignment:
    """The assignment of each of `clients` that take turns on one host's paths."""
    s2c, c2s = (replace(r, raw_s=r.raw_s * clients) for r in (assignment.s2c, assignment.c2s))
    return Assignment(s2c, c2s, assignment.start_s)


def _sizes(request: EstimateRequest) -> tuple[int, int]:
    return request.model_bytes, request.upload_bytes or request.model_bytes


def _bounded(seconds: float) -> float:
    return min(max(seconds, SHORTEST_ESTIMATE_S), MAX_SECONDS)


def _joins(network: Network, switch: int, direction: Direction, path: Path) -> bool:
    """Whether `path` leads between the server and `switch`, over real links and with no loop."""
    ends = (network.server, switch) if direction is Direction.S2C else (switch, network.server)
    return path[:1] + path[-1:] == ends and len(set(path)) == len(path) and network.carries(path)


def _fault(network: Network, switch: int, assignment: Assignment | None) -> str | None:
    """What is wrong with an assignment for a client on `switch`, if anything."""
    if not isinstance(assignment, Assignment):
        return "no Assignment"
    for direction, route in zip(Direction, (assignment.s2c, assignment.c2s), strict=True):
        if not _joins(network, switch, direction, route.path):
            return f"the {direction} path {route.path}, which is not a tuple of linked switches"
        if not 0 < route.raw_s < math.inf:
            return f"the {direction} time {route.raw_s}"
    return None if 0 <= assignment.start_s < math.inf else f"the start time {assignment.start_s}"


def _explain(client: str, plan: _Plan) -> None:
    for direction, route in plan.routes():
        log.info(
            "round %d: %r %s takes %s: %s", plan.round, client, direction, route.path, route.why
        )
