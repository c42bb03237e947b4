"""A grid over one gRPC stream per site, which times every task on the server's clock."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import grpc
from flwr.app import Message, RecordDict

from flcommon import flower_internals, frames, wire
from flcommon.credentials import Identity, check_name, read_identity, read_revoked
from flcommon.flower_internals import WireError
from flcommon.frames import Kind
from flcommon.resumable import Part, ResumableStream
from flserver.grids.base import Site
from flserver.grids.mailbox import MailboxGrid
from flserver.grids.task_tracker import Finished, TaskTracker
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

MAX_CLIENTS = 2000
#: How long `close` lets the goodbyes travel.
GOODBYE_S = 5.0
#: A site is waited for as long as it had worked on its task, up to this many times `silence_s`.
LONGEST_WAIT = 10
_WATCH_S = 1.0


@dataclass(eq=False)
class _Session:
    """A site's process, through all its connections."""

    id: str
    node_id: int
    site: Site
    stream: ResumableStream = field(default_factory=ResumableStream)
    tracker: TaskTracker = field(default_factory=TaskTracker)
    #: Tasks behind the one in flight, with their bytes.
    queue: deque[tuple[Message, list[Part]]] = field(default_factory=deque)
    call: grpc.ServicerContext | None = None
    #: When its last frame came.
    heard_s: float = 0.0
    #: Without a call: how much longer the site is waited for.
    wait_s: float = 0.0
    #: Held to take in a frame or to change `call`. Take it before the grid's lock.
    reading: threading.Lock = field(default_factory=threading.Lock)


class StreamGrid(MailboxGrid):
    """Serves sites that run `flclient.stream.serve`, from now until `close`.

    `listen` is HOST:PORT, where port 0 takes a free one; `address` gives the result. Beyond
    loopback it takes `keys`, the server's folder from `hybridflow keys`, or `insecure`. A
    `wire_scale` over 1 pads the arrays both ways. A site that loses its connection keeps its node
    id and its tasks for `silence_s`, or longer in a long task. Leaving a `with` block by an
    exception says no goodbye, so the sites wait for a resumed run.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:9092",
        keys: Path | None = None,
        insecure: bool = False,
        wire_scale: float = 1.0,
        silence_s: float = frames.SILENCE_S,
    ) -> None:
        super().__init__()
        identity = read_identity(listen, keys, insecure)
        flower_internals.claim_identity()
        self.wire_scale = max(wire_scale, 1.0)
        self._silence_s, self._heartbeat_s = silence_s, silence_s / frames.HEARTBEATS
        self._keys, self._revoked_fault = keys, ""
        self._revoked = read_revoked(keys) if keys else frozenset()
        self._sessions: dict[int, _Session] = {}
        self._node_ids = itertools.count(2)
        self._closed, self._goodbye = threading.Event(), False
        self._left = threading.Condition(self._lock)
        join = grpc.stream_stream_rpc_method_handler(self._join)
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CLIENTS, "stream"),
            [grpc.method_handlers_generic_handler(frames.SERVICE, {frames.METHOD: join})],
            options=_options(silence_s),
            maximum_concurrent_rpcs=MAX_CLIENTS,
        )
        self.address = f"{listen.rpartition(':')[0]}:{_bind(self._server, listen, identity)}"
        self._server.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> Self:
        return self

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
                node_id: session.site
                for node_id, session in self._sessions.items()
                if not (task := session.tracker.task) or task.metadata.message_id in self._awaited
            }

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def _push(self, message: Message) -> str:
        task_id = flower_internals.stamp(message)
        try:
            download = wire.encode(task_id, message, self.wire_scale)
        except WireError as error:
            raise InputError(f"the task cannot be sent: {error}") from error
        task = flower_internals.with_content(message, RecordDict())
        with self._lock:
            self._awaited.add(task_id)
            if session := self._sessions.get(message.metadata.dst_node_id):
                session.queue.append((task, download))
                self._send_next(session)
            else:
                self._deliver(flower_internals.lost_reply(task, "the site is not connected"))
        return task_id

    def abandon(self, message_id: str) -> None:
        with self._lock:
            super().abandon(message_id)
            for session in self._sessions.values():  # A queued task holds on to its model.
                queue = session.queue
                session.queue = deque(t for t in queue if t[0].metadata.message_id != message_id)

    def _send_next(self, session: _Session) -> None:
        if session.queue and not session.tracker.task:
            task, download = session.queue.popleft()
            session.tracker.begin(task, self.now())
            session.stream.send(download)

    def _join(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve one connection: this thread writes, and another reads."""
        headers = dict(call.invocation_metadata())
        site = Site(headers.get(frames.NAME_HEADER, ""), _peer_address(call.peer()))
        received = headers.get(frames.RECEIVED_HEADER, "")
        try:
            self._check_site(site.name, call)
            if received and not (received.isdecimal() and len(received) <= 20):
                raise InputError("its position in the stream is not a number")
            session = self._session_of(site, headers.get(frames.SESSION_HEADER, ""), bool(received))
        except InputError as error:
            log.warning("refused a site at %s: %s", site.address, error)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        if session is None:
            call.abort(grpc.StatusCode.NOT_FOUND, "no such session")
            return
        with session.reading, self._lock:
            if session.node_id not in self._sessions:
                return
            try:
                outgoing = session.stream.connect(int(received or 0), self._heartbeat_s)
            except WireError as error:  # A call that the site has given up can arrive late.
                call.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
            if session.call:
                session.call.cancel()
            session.call, session.site, session.heard_s = call, site, self.now()
            welcome = frames.Welcome(self.wire_scale, self._silence_s, session.stream.received)
        reader = threading.Thread(target=self._read, args=(session, call, incoming), daemon=True)
        reader.start()
        yield welcome.frame()
        yield from outgoing
        reader.join()  # The site answers a goodbye.

    def _check_site(self, name: str, call: grpc.ServicerContext) -> None:
        check_name(name)
        if self._keys and call.auth_context().get("x509_common_name") != [name.encode()]:
            raise InputError(f"its certificate was not issued to '{name}'")
        if name in self._read_revoked():
            raise InputError(f"{name} is revoked")

    def _read_revoked(self) -> frozenset[str]:
        """The list as it is now; the last good one while the file is damaged."""
        try:
            if self._keys:
                self._revoked, self._revoked_fault = read_revoked(self._keys), ""
        except InputError as error:
            if str(error) != self._revoked_fault:
                self._revoked_fault = str(error)
                log.error("the list of revoked sites stays as it was: %s", error)
        return self._revoked

    def _session_of(self, site: Site, session_id: str, resuming: bool) -> _Session | None:
        """The caller's session, which may be new. None if the one that it resumes is over."""
        with self._lock:
            old = next((s for s in self._sessions.values() if s.site.name == site.name), None)
            if old and old.id == session_id:
                return old
            if old and resuming:
                raise InputError(f"another client joined as {site.name}, from {old.site.address}")
            if resuming:
                return None
            if old:
                self._remove(old, f"a new process joined as {site.name}, from {site.address}")
            session = _Session(session_id, next(self._node_ids), site, wait_s=self._silence_s)
            self._sessions[session.node_id] = session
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
                with session.reading:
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
            self._disconnect(session, call)

    def _handle(self, session: _Session, kind: Kind, body: memoryview) -> None:
        if kind is Kind.GOODBYE:
            self._remove(session, frames.text(body))
            return
        if kind is not Kind.DATA:
            raise WireError(f"a {kind.name} frame out of place")
        session.heard_s = self.now()
        for event in session.tracker.feed(session.stream.receive(body), session.heard_s):
            with self._lock:
                if isinstance(event, Finished):
                    self._deliver(event.reply, event.timing)
                    self._send_next(session)
                else:
                    self.refused += 1
                    what = f"refused a reply from {session.site.name}"
                    log.warning("%s, which holds no task %r", what, event.task_id)

    def _disconnect(self, session: _Session, call: grpc.ServicerContext) -> None:
        """Start to wait for a site whose connection has ended."""
        with session.reading, self._lock:
            call.cancel()
            if session.call is call:
                session.call, session.wait_s = None, self._wait_s(session)
                session.stream.disconnect()
                log.info(
                    "%s lost its connection; waiting %.0f s", session.site.name, session.wait_s
                )

    def _wait_s(self, session: _Session) -> float:
        """The wait runs from the site's last frame, but leaves it time to call again."""
        tracker, silence_s = session.tracker, self._silence_s
        worked_s = session.heard_s - tracker.times_s[0] if tracker.task else 0.0
        until_s = session.heard_s + min(max(silence_s, worked_s), LONGEST_WAIT * silence_s)
        return max(until_s - self.now(), frames.MISSED_HEARTBEATS * self._heartbeat_s)

    def _remove(self, session: _Session, reason: str) -> None:
        """End a session, and fail its tasks."""
        with self._lock:
            if self._sessions.pop(session.node_id, None) is None:
                return
            if not self._closed.is_set():
                log.warning("%s left: %s", session.site.name, reason)
            for task in [session.tracker.task, *(task for task, _ in session.queue)]:
                if task:
                    self._deliver(flower_internals.lost_reply(task, reason))
            session.queue.clear()
            call, session.call = session.call, None
            if call:
                call.cancel()
            session.stream.disconnect()
            self._left.notify_all()
        self._news.set()

    def _watch(self) -> None:
        """Remove the sites that stay away or are revoked."""
        step_s = min(_WATCH_S, self._heartbeat_s)
        while not self._closed.wait(step_s):
            revoked = self._read_revoked()
            with self._lock:
                for session in list(self._sessions.values()):
                    if session.site.name in revoked:
                        self._remove(session, "it is revoked")
                    elif session.call is None:
                        # Steps are counted, so that time in which the server stood still is not.
                        session.wait_s -= step_s
                        if session.wait_s < 0:
                            self._remove(session, "it lost its connection, and did not come back")


def _options(silence_s: float) -> list[tuple[str, int]]:
    """Ping a site that misses its heartbeats: gRPC answers even while the app holds the GIL."""
    return [
        *frames.GRPC_OPTIONS,
        ("grpc.so_reuseport", 0),
        ("grpc.keepalive_time_ms", round(2000 * silence_s / frames.HEARTBEATS)),
        ("grpc.keepalive_timeout_ms", round(1000 * silence_s)),
        ("grpc.http2.ping_timeout_ms", round(1000 * silence_s)),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _bind(server: grpc.Server, listen: str, identity: Identity | None) -> int:
    try:
        if identity is None:
            return int(server.add_insecure_port(listen))
        credentials = grpc.ssl_server_credentials(
            [(identity.private_key, identity.certificate)],
            identity.authority,
            require_client_auth=True,
        )
        return int(server.add_secure_port(listen, credentials))
    except RuntimeError as error:
        raise InputError(f"cannot listen on {listen}: in use, or not this machine's") from error


def _peer_address(peer: str) -> str:
    """The IP address in gRPC's `ipv4:10.0.0.2:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(peer.partition(":")[2]).rpartition(":")[0].strip("[]")
