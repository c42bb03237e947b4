"""The controller as a whole, with no I/O: it joins the requests, the planner and the switches.

An operation that has to wait is a generator, which yields until its condition holds. One runs at a
time, so the planner is never used twice at once, while the switches are served all along.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from controller.config import ControllerConfig
from controller.core.planner import Planner
from controller.openflow.fabric import Fabric
from controller.openflow.forwarding import Pair, Path
from controller.recovery import Recovery
from controller.saved_state import SavedState
from hybridflow_utils.errors import InputError
from sdn_protocol.messages import (
    MAX_CLIENTS,
    Done,
    ErrorReply,
    EstimateReply,
    EstimateRequest,
    Message,
    Paths,
    ReportRequest,
    parse_request,
)

log = logging.getLogger(__name__)

ARP_WAIT_S = 1.5
ARP_WAIT_AGAIN_S = 0.1  # for an address that the last estimate did not find either
ARP_EVERY_S = 0.25
CONFIRM_S = 1.5
CLIENT_LIFE_S = 86_400.0
MAINTAIN_EVERY_S = 0.25

_PER_CLIENT = ("estimates", "paths", "start_s")

Result = TypeVar("Result")
Operation = Generator[None, None, Result]
Failures = dict[str, set[int]]  # by client, the switches that did not confirm its paths


class Service:
    """Answers requests, and keeps the paths that it has promised.

    `offload` runs slow work elsewhere. `saved` is what an earlier controller gave to `save`.
    """

    def __init__(
        self,
        config: ControllerConfig,
        now: float,
        offload: Callable[[Callable[[], Any]], Future[Any]],
        save: Callable[[SavedState], None],
        saved: SavedState | None = None,
    ) -> None:
        self.fabric = Fabric(config, self._switch_joined)
        self.clients: dict[str, Pair] = {}  # (server, client) addresses, longest unnamed first
        self._planner = Planner(config)
        self._offload, self._save = offload, save
        self._recovery = Recovery(saved, now, self._adopt)
        self._now = now
        self._operations: deque[Operation[None]] = deque()
        self._named_s: dict[str, float] = {}
        self._missing: set[str] = set()
        self._hops: dict[str, set[Pair]] = {}  # by server, the pairs in its latest trees
        self._maintain_s = now
        self._maintained_version = self.fabric.version

    def submit(self, data: bytes, respond: Callable[[Message], None]) -> None:
        """Take a request. `respond` is called once, now or from a later `advance`."""
        self.fabric.counts["requests"] += 1
        try:
            request = parse_request(data)
        except InputError as error:
            respond(self._refuse(error))
            return
        if isinstance(request, EstimateRequest):
            self._operations.append(self._answer(self._estimate(request), respond))
        elif isinstance(request, ReportRequest):
            self._operations.append(self._answer(self._report(request), respond))
        else:
            respond(self.fabric.snapshot())

    def tick(self, now: float) -> None:
        """Do what is due. Call it many times in a poll interval."""
        self._now = now
        self.fabric.tick(now)
        if self._recovery.is_over and not self._operations and now >= self._maintain_s:
            self._maintain_s = now + MAINTAIN_EVERY_S
            if self._maintained_version != self.fabric.version or self._expired_client():
                self._operations.append(self._maintain())

    def advance(self, now: float) -> None:
        """Carry the operations as far as they can go. Call it after every event."""
        self._now = now
        self._recovery.check(self.fabric, now)
        while self._operations and not self._recovery.blocks_requests(now):
            operation = self._operations.popleft()  # so that one that raises is not tried again
            for _ in operation:
                self._operations.appendleft(operation)
                return

    def _refuse(self, error: Exception) -> ErrorReply:
        self.fabric.counts["requests_refused"] += 1
        return ErrorReply(error=str(error))

    def _answer(
        self, operation: Operation[Message], respond: Callable[[Message], None]
    ) -> Operation[None]:
        if self.fabric.frozen:
            self._recovery.end(self.fabric)
        try:
            reply = yield from operation
        except InputError as error:
            reply = self._refuse(error)
        except Exception as error:  # a user's scheduler may raise anything
            log.exception("a request failed")
            reply = self._refuse(RuntimeError(f"the controller failed: {error!r}"))
        respond(reply)

    def _estimate(self, request: EstimateRequest) -> Operation[Message]:
        yield from self._find({request.server, *request.clients.values()})
        pairs = {client: (request.server, ip) for client, ip in request.clients.items()}
        reply, failed = yield from self._plan(request, pairs, avoid=set())
        if failed:  # try those clients once more, around the switches that failed
            others = request.model_copy(update={"busy": list(reply.paths), "relay": None})
            again = {client: pairs[client] for client in failed}
            second, _ = yield from self._plan(others, again, avoid=set().union(*failed.values()))
            reply = _merged(reply, second)
        for client, pair in pairs.items():
            self.clients.pop(client, None)
            self.clients[client], self._named_s[client] = pair, self._now
        self._drop_unused()
        yield from self._save_state()
        return reply

    def _plan(
        self, request: EstimateRequest, pairs: Mapping[str, Pair], avoid: set[int]
    ) -> Operation[tuple[EstimateReply, Failures]]:
        """Choose, install and commit paths for the clients in `pairs`."""
        self.fabric.refresh(self._now)
        snapshot = self.fabric.snapshot()
        links = [link for link in snapshot.links if avoid.isdisjoint((link.src, link.dst))]
        usable = snapshot.model_copy(update={"links": links})
        reply = yield from self._in_thread(partial(self._planner.estimate, usable, request))
        paths = {client: both for client, both in reply.paths.items() if client in pairs}
        hops = {(src, dst): path for src, dst, path in reply.relay.paths} if reply.relay else {}
        # Acknowledgements take the way back, so that they too are counted as training.
        both_ways = {pair[::-1]: path[::-1] for pair, path in hops.items()} | hops
        failed = yield from self._install(paths, pairs, both_ways)
        if failed or any(self.fabric.lacking(*hop) != set() for hop in hops.items()):
            reply = reply.model_copy(update={"relay": None})
        self._hops[request.server] = set(both_ways if reply.relay else ())
        reply = _only(reply, paths.keys() - failed.keys())
        self._planner.commit(reply)
        return reply, failed

    def _report(self, request: ReportRequest) -> Operation[Message]:
        self._planner.report(request)
        yield from self._save_state()
        return Done()

    def _maintain(self) -> Operation[None]:
        """Move paths off links that are gone, and drop clients that are."""
        self._maintained_version = self.fabric.version
        repaired = yield from self._in_thread(partial(self._planner.repair, self.fabric.snapshot()))
        paths = {client: new for client, new in repaired.items() if new and client in self.clients}
        self.fabric.counts["paths_repaired"] += len(paths)
        yield from self._install(paths, self.clients, {})
        self._drop_unused()
        yield from self._save_state()

    def _find(self, ips: set[str]) -> Operation[None]:
        """Ask the network for the addresses that have not been heard from."""
        known = self.fabric.hosts.macs.keys()
        awaited = ips - self._missing
        start_s = self._now
        while self.fabric.switches and not ips <= known:
            self.fabric.host_frames.ask_for(sorted(ips - known))
            self.fabric.host_frames.tick()
            yield from self._until(lambda: ips <= known, ARP_WAIT_AGAIN_S)
            yield from self._until(lambda: awaited <= known, ARP_EVERY_S - ARP_WAIT_AGAIN_S)
            if awaited <= known or self._now - start_s >= ARP_WAIT_S:
                break
        self._missing = ips - known if self.fabric.switches else set()

    def _install(
        self, paths: Mapping[str, Paths], pairs: Mapping[str, Pair], hops: dict[Pair, Path]
    ) -> Operation[Failures]:
        """Install paths and trees' hops. Return the clients whose paths are unconfirmed."""
        fabric = self.fabric
        wanted = {client: _routes(pairs[client], both) for client, both in paths.items()}
        direct = {pair: path for both in wanted.values() for pair, path in both.items()}
        routes = hops | direct
        involved = {dpid for path in routes.values() for dpid in path}
        fabric.prepare_paths(routes)
        silent = yield from self._confirmation(involved)
        fabric.switch_paths(routes)
        yield from self._confirmation(involved - silent)
        failed: Failures = {}
        for client, both in wanted.items():
            for pair, path in both.items():
                lacking = fabric.lacking(pair, path)
                if lacking is None or lacking:
                    failed.setdefault(client, set()).update(lacking or ())
        kept = {pair for client in wanted.keys() - failed.keys() for pair in wanted[client]}
        for pair in direct.keys() - kept:
            del fabric.routes[pair]
        for client, switches in failed.items():
            log.warning(
                "the paths of %r are not installed; switches at fault: %s", client, sorted(switches)
            )
        fabric.counts["paths_failed"] += len(failed)
        return failed

    def _confirmation(self, dpids: set[int]) -> Operation[set[int]]:
        """Wait for switches to answer, for as long as some still do. Return the silent ones."""
        switches, fewest, deadline_s = self.fabric.switches, len(dpids), self._now + CONFIRM_S

        def unsettled(among: set[int]) -> set[int]:
            return {n for n in among if n in switches and not switches[n].settled}

        waiting = dpids
        while True:
            waiting = unsettled(waiting) or unsettled(dpids)  # one may have been sent more since
            if len(waiting) < fewest:
                fewest, deadline_s = len(waiting), self._now + CONFIRM_S
            if not waiting or self._now >= deadline_s:
                return waiting
            yield

    def _expired_client(self) -> str | None:
        """A client that no estimate has named for long, or that is one too many."""
        oldest = next(iter(self.clients), None)
        if oldest is None or len(self.clients) > MAX_CLIENTS:
            return oldest
        return oldest if self._now - self._named_s[oldest] > CLIENT_LIFE_S else None

    def _drop_unused(self) -> None:
        while (client := self._expired_client()) is not None:
            del self.clients[client], self._named_s[client]
            self._planner.forget(client)
        used = {way for pair in self.clients.values() for way in (pair, pair[::-1])}
        servers = {server for server, _ in self.clients.values()}
        self._hops = {server: hops for server, hops in self._hops.items() if server in servers}
        for pair in self.fabric.routes.keys() - used.union(*self._hops.values()):
            del self.fabric.routes[pair]
        self.fabric.finish_paths()

    def _until(self, condition: Callable[[], bool], limit_s: float) -> Operation[None]:
        deadline_s = self._now + limit_s
        while not condition() and self._now < deadline_s:
            yield

    def _in_thread(self, work: Callable[[], Result]) -> Operation[Result]:
        future = self._offload(work)
        while not future.done():
            yield
        return future.result()

    def _save_state(self) -> Operation[None]:
        if not self._recovery.is_over:
            return
        fabric = self.fabric
        saved = SavedState.model_construct(
            switches=list(fabric.switches),
            links=list(fabric.topology.links),
            places=dict(fabric.hosts.places),
            macs=dict(fabric.hosts.macs),
            clients=dict(self.clients),
            routes=[(*pair, path) for pair, path in fabric.routes.items()],
            planner=self._planner.state(),
        )
        yield from self._in_thread(partial(self._save, saved))

    def _switch_joined(self, dpid: int, has_our_rules: bool, now: float) -> None:
        self._now = now
        self._recovery.switch_joined(self.fabric, dpid, has_our_rules, now)

    def _adopt(self, saved: SavedState) -> None:
        self.clients.update(saved.clients)
        self._named_s.update(dict.fromkeys(saved.clients, self._now))
        try:
            self._planner.restore(saved.planner)
        except ValueError as error:
            log.warning("the saved correction factors cannot be used: %s", error)


def _routes(pair: Pair, paths: Paths) -> dict[Pair, Path]:
    server, client = pair
    return {(server, client): paths.s2c, (client, server): paths.c2s}


def _only(reply: EstimateReply, clients: set[str]) -> EstimateReply:
    """`reply` with all but `clients` moved to the unreachable."""
    kept = {
        key: {client: value for client, value in getattr(reply, key).items() if client in clients}
        for key in _PER_CLIENT
    }
    lost = [client for client in reply.paths if client not in clients]
    return reply.model_copy(update={**kept, "unreachable": reply.unreachable + lost})


def _merged(first: EstimateReply, second: EstimateReply) -> EstimateReply:
    """`first` with the clients that only `second` could place."""
    both = {key: getattr(first, key) | getattr(second, key) for key in _PER_CLIENT}
    lost = [client for client in first.unreachable if client not in second.paths]
    return first.model_copy(update={**both, "unreachable": lost})
