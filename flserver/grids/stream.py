"""A grid over one gRPC stream per site, which times every task on the server's clock."""

import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import grpc
import numpy as np
from flwr.app import ArrayRecord, Message

from flcommon import connections, flower_internals, frames, wire
from flcommon.credentials import RevokedSites, read_identity
from flcommon.flower_internals import WireError
from flcommon.frames import Kind
from flcommon.padding import padded
from flcommon.pieces import PieceService
from flcommon.relay import SUM_TASK, Peer
from flcommon.resumable import ResumableStream
from flserver.grids.base import Route, Site, Sum
from flserver.grids.mailbox import MailboxGrid
from flserver.grids.relay import Member, Root
from flserver.grids.task_tracker import Task, TaskTracker
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

MAX_CLIENTS = 2000
#: A site has its stream, and a call for each tree in which it is the server's child.
_MAX_CALLS = 10 * MAX_CLIENTS
#: How long `close` lets the goodbyes travel.
GOODBYE_S = 5.0
#: A site is waited for as long as it had worked on its task, up to this many times `silence_s`.
LONGEST_WAIT = 10
_WATCH_S = 1.0


@dataclass(eq=False, kw_only=True)
class _Session(Member):
    """A site's process, through all its connections. Changed only under the grid's lock."""

    id: str
    site: Site
    stream: ResumableStream
    #: When its last frame came.
    heard_s: float = 0.0
    #: Without a call: how much longer the site is waited for.
    wait_s: float = 0.0

    def hang_up(self) -> None:
        if self.call:
            self.call.cancel()
        self.call = None
        self.stream.disconnect()


class StreamGrid(MailboxGrid):
    """Serves sites that run `flclient.stream.serve`, from now until `close`.

    `listen` is HOST:PORT, where port 0 takes a free one; `address` gives the result. Beyond
    loopback it takes `keys`, the server's folder from `hybridflow keys`, or `insecure`. A site that
    loses its connection keeps its node id and its tasks for `silence_s`, or longer in a long task.
    Leaving a `with` block by an exception says no goodbye, so the sites wait for a resumed run.
    """

    pipelines = True

    def __init__(
        self,
        listen: str = "127.0.0.1:9092",
        keys: Path | None = None,
        insecure: bool = False,
        silence_s: float = frames.SILENCE_S,
    ) -> None:
        super().__init__()
        self._identity = read_identity(listen, keys, insecure)
        flower_internals.claim_identity()
        self._silence_s, self._heartbeat_s = silence_s, silence_s / frames.HEARTBEATS
        self._revoked = RevokedSites(keys)
        self._sessions: dict[int, _Session] = {}
        self._node_ids = itertools.count(2)
        self._goodbye = False
        self._left = threading.Condition(self._lock)
        join = grpc.stream_stream_rpc_method_handler(self._join)
        streams = grpc.method_handlers_generic_handler(frames.SERVICE, {frames.METHOD: join})
        pieces = PieceService(self._check_site, on_added=self._news.set)
        self._root = Root(self, pieces)
        self._server, port = connections.listen(
            listen, self._identity, [streams, pieces.handler()], _MAX_CALLS, silence_s
        )
        self.address = f"{listen.rpartition(':')[0]}:{port}"
        threading.Thread(target=self._watch, daemon=True).start()

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(goodbye=error_type is None)

    def close(self, goodbye: bool = True) -> None:
        """Stop serving. After a goodbye the sites exit; without one they keep calling."""
        with self._lock:
            self._closed.set()
            self._goodbye = goodbye
            if goodbye:  # A site that is between connections gets it when it is back.
                for session in self._sessions.values():
                    session.stream.close(frames.goodbye())
                self._left.wait_for(lambda: not self._sessions, GOODBYE_S)
            for session in list(self._sessions.values()):
                self._remove(session, "the server stopped")
        self._server.stop(0).wait()

    def sites(self) -> dict[int, Site]:
        with self._lock:
            return {
                node_id: replace(session.site, relays=session.relays(self.now()))
                for node_id, session in self._sessions.items()
                if all(t.pipelined or t.id in self._awaited for t in session.tasks.sent.values())
            }

    def wire_bytes(self, size_bytes: int) -> int:
        return padded(size_bytes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def push_relayed(
        self, messages: Sequence[Message], shared: ArrayRecord, route: Route
    ) -> list[str]:
        messages = self._root.share(messages, shared, route, self._members())
        self._news.set()  # Replies may have come meanwhile.
        return self.push_messages(messages)

    def add_up(
        self, message_ids: Sequence[str], like: np.ndarray, route: Route | None, timeout_s: float
    ) -> Sum:
        wanted = set(message_ids)
        holders = {m.answered: m for m in self._members() if m.answered in wanted}
        try:
            return self._root.add_up(holders, like, route, timeout_s)
        finally:
            self._news.set()

    def _members(self) -> list[Member]:
        with self._lock:
            return list(self._sessions.values())

    def _push(self, message: Message) -> str:
        try:
            task = Task(message)
        except WireError as error:
            raise InputError(f"the task cannot be sent: {error}") from error
        with self._lock:
            self._awaited[task.id] = message.metadata.dst_node_id
            if session := self._sessions.get(message.metadata.dst_node_id):
                session.tasks.push(task, self.now())
            else:
                self._lose(message, "the site is not connected")
        return task.id

    def abandon(self, message_id: str) -> None:
        with self._lock:
            if session := self._sessions.get(self._awaited.get(message_id, 0)):
                session.tasks.cancel(message_id, self.now())
            super().abandon(message_id)

    def _join(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve one connection: this thread writes, and another reads."""
        headers = dict(call.invocation_metadata())
        site = Site(headers.get(frames.NAME_HEADER, ""), connections.caller_address(call))
        received = headers.get(frames.RECEIVED_HEADER, "")
        try:
            self._check_site(site.name, call)
            peer = Peer.from_headers(site.name, site.address, headers)
            if received and not (received.isdecimal() and len(received) <= 20):
                raise InputError("its position in the stream is not a number")
            with self._lock:
                session = self._session_of(site, headers.get(frames.SESSION_HEADER, ""), received)
                outgoing = session.stream.connect(int(received or 0), self._heartbeat_s)
                if session.call:
                    session.call.cancel()
                session.call, session.site, session.heard_s = call, site, self.now()
                session.peer = peer
                welcome = frames.Welcome(self._silence_s, session.stream.received)
        except InputError as error:
            log.warning("refused a site at %s: %s", site.address, error)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except LookupError as error:
            call.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except WireError as error:  # A call that the site has given up can arrive late.
            call.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
        reader = threading.Thread(target=self._read, args=(session, call, incoming), daemon=True)
        reader.start()
        yield welcome.frame()
        yield from outgoing
        reader.join()  # The site answers a goodbye.

    def _check_site(self, name: str, call: grpc.ServicerContext) -> None:
        connections.check_caller(self._identity, name, call)
        if name in self._revoked.read():
            raise InputError(f"{name} is revoked")

    def _session_of(self, site: Site, session_id: str, received: str) -> _Session:
        """The caller's session, which may be new. `LookupError` if it resumes one that is over."""
        old = next((s for s in self._sessions.values() if s.name == site.name), None)
        if old and old.id == session_id:
            return old
        if old and received:
            raise InputError(f"another client joined as {site.name}, from {old.site.address}")
        if received:
            raise LookupError("no such session")
        if old:
            self._remove(old, f"a new process joined as {site.name}, from {site.address}")
        if len(self._sessions) >= MAX_CLIENTS:
            raise InputError(f"the server has its limit of {MAX_CLIENTS} sites")
        node_id, stream = next(self._node_ids), ResumableStream()
        session = self._sessions[node_id] = _Session(
            site.name, node_id, TaskTracker(stream.send), id=session_id, site=site, stream=stream
        )
        if self._goodbye:
            session.stream.close(frames.goodbye())
        log.info("%s joined from %s", site.name, site.address)
        self._news.set()
        return session

    def _read(
        self, session: _Session, call: grpc.ServicerContext, incoming: Iterator[bytes]
    ) -> None:
        try:
            for data in incoming:
                with self._lock:
                    if session.call is not call:
                        return
                    self._handle(session, *frames.parse(data))
        except wire.TooLargeError as error:
            self._remove(session, f"the server refused its reply: {error}")
        except WireError as error:
            self._remove(session, f"it broke the protocol: {error}")
        except grpc.RpcError:
            pass
        finally:
            with self._lock:
                if session.call is call:
                    session.hang_up()
                    session.wait_s = wait_s = self._wait_s(session)
                    log.info("%s lost its connection; waiting %.0f s", session.name, wait_s)

    def _handle(self, session: _Session, kind: Kind, body: memoryview) -> None:
        if kind is Kind.GOODBYE:
            self._remove(session, frames.text(body))
            return
        if kind is not Kind.DATA:
            raise WireError(f"a {kind.name} frame out of place")
        session.heard_s = self.now()
        for item in session.tasks.feed(session.stream.receive(body), session.heard_s):
            if isinstance(item, wire.Notice):
                self.refused += 1
                log.warning("refused a reply from %s: no task %r", session.name, item.task_id)
                continue
            reply, timing = item
            if reply.metadata.message_type != SUM_TASK:
                session.answered = reply.metadata.reply_to_message_id
            session.download = None
            self._deliver(reply, timing)

    def _wait_s(self, session: _Session) -> float:
        """The wait runs from the site's last frame, but leaves it time to call again."""
        task, silence_s = session.tasks.oldest(), self._silence_s
        worked_s = session.heard_s - task.times_s[0] if task else 0.0
        until_s = session.heard_s + min(max(silence_s, worked_s), LONGEST_WAIT * silence_s)
        return max(until_s - self.now(), frames.MISSED_HEARTBEATS * self._heartbeat_s)

    def _remove(self, session: _Session, reason: str) -> None:
        """End a session, and fail its tasks."""
        with self._lock:
            if self._sessions.pop(session.node_id, None) is None:
                return
            if not self._closed.is_set():
                log.warning("%s left: %s", session.name, reason)
            for task in [*session.tasks.sent.values(), *session.tasks.queued]:
                self._lose(task.message, reason)
            session.tasks.queued.clear()
            session.hang_up()
            self._left.notify_all()
        self._news.set()

    def _watch(self) -> None:
        """Remove the sites that stay away or are revoked."""
        step_s = min(_WATCH_S, self._heartbeat_s)
        while not self._closed.wait(step_s):
            revoked = self._revoked.read()
            with self._lock:
                for session in list(self._sessions.values()):
                    if session.name in revoked:
                        self._remove(session, "it is revoked")
                    elif session.call is None:
                        # Count ticks, so that a paused server does not expire its sites.
                        session.wait_s -= step_s
                        if session.wait_s < 0:
                            self._remove(session, "it lost its connection, and did not come back")
