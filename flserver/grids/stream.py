"""A grid over one gRPC stream per client, which times every task on the server's clock."""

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

from flcommon import flower_internals, frames
from flcommon.credentials import Identity, check_name, read_identity
from flcommon.flower_internals import WireError
from flcommon.frames import Kind
from flcommon.outbox import Outbox
from flserver.grids.base import Site
from flserver.grids.mailbox import MailboxGrid
from flserver.grids.session import Finished, Refused, Session
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

MAX_CLIENTS = 2000
#: How long `close` lets the goodbyes travel.
GOODBYE_S = 5.0


@dataclass(eq=False)
class _Client:
    node_id: int
    site: Site
    call: grpc.ServicerContext
    outbox: Outbox
    heard_s: float
    session: Session = field(default_factory=Session)
    #: Tasks behind the one in flight, with their frames.
    queue: deque[tuple[Message, Iterator[bytes]]] = field(default_factory=deque)


class StreamGrid(MailboxGrid):
    """Serves clients that run `flclient.stream.serve`, from now until `close`.

    `listen` is HOST:PORT, where port 0 takes a free one; `address` gives the result. Beyond
    loopback it takes `keys`, the server's folder from `hybridflow keys`, or `insecure`. A
    `wire_scale` over 1 pads the arrays both ways. A client is dropped after `silence_s` without
    a frame. Leaving a `with` block by an exception says no goodbye, so the clients wait for a
    resumed run.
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
        self._silence_s = silence_s
        self._authenticated = identity is not None
        self._clients: dict[int, _Client] = {}
        # Also those that were dismissed and have yet to hang up.
        self._streams: set[_Client] = set()
        self._node_ids = itertools.count(2)
        self._closed = threading.Event()
        join = grpc.stream_stream_rpc_method_handler(self._join)
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_CLIENTS, "stream"),
            [grpc.method_handlers_generic_handler(frames.SERVICE, {frames.METHOD: join})],
            options=[*frames.GRPC_OPTIONS, ("grpc.so_reuseport", 0)],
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
        """Stop serving. After a goodbye the clients exit; without one they keep calling."""
        with self._lock:
            self._closed.set()
            for client in self._streams:
                client.outbox.close(*[frames.frame(Kind.GOODBYE)] * goodbye)
        self._server.stop(GOODBYE_S if goodbye else 0).wait()

    def sites(self) -> dict[int, Site]:
        with self._lock:
            return {
                node_id: client.site
                for node_id, client in self._clients.items()
                if not (task := client.session.task) or task.metadata.message_id in self._awaited
            }

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push(message) for message in messages]

    def _push(self, message: Message) -> str:
        task_id = flower_internals.stamp(message)
        try:
            download = frames.encode(task_id, message, self.wire_scale)
        except WireError as error:
            raise InputError(f"the model is too large for the stream: {error}") from error
        task = flower_internals.with_content(message, RecordDict())
        with self._lock:
            self._awaited.add(task_id)
            if client := self._clients.get(message.metadata.dst_node_id):
                client.queue.append((task, download))
                self._send_next(client)
            else:
                self._deliver(flower_internals.lost_reply(task, "the client is not connected"))
        return task_id

    def _send_next(self, client: _Client) -> None:
        while client.queue and not client.session.task:
            task, download = client.queue.popleft()
            if task.metadata.message_id in self._awaited:
                client.session.begin(task, self.now())
                client.outbox.put(download)

    def _join(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve one stream: this thread writes, and another reads."""
        site = Site(self._site_name(call), _peer_address(call.peer()))
        outbox = Outbox(self._silence_s)
        client = _Client(next(self._node_ids), site, call, outbox, self.now())
        yield frames.welcome(self.wire_scale, self._silence_s)
        with self._lock:
            if self._closed.is_set():
                return
            for other in [c for c in self._clients.values() if c.site.name == site.name]:
                reason = f"another client joined as {site.name}, from {site.address}"
                other.outbox.close(frames.frame(Kind.GOODBYE, reason.encode()))
                self._remove(other, reason)
            self._clients[client.node_id] = client
            self._streams.add(client)
        log.info("%s joined from %s", site.name, site.address)
        self._news.set()
        threading.Thread(target=self._read, args=(client, incoming), daemon=True).start()
        yield from outbox

    def _site_name(self, call: grpc.ServicerContext) -> str:
        name = dict(call.invocation_metadata()).get(frames.NAME_HEADER, "")
        try:
            check_name(name)
            certified = call.auth_context().get("x509_common_name")
            if self._authenticated and certified != [name.encode()]:
                raise InputError(f"its certificate was not issued to '{name}'")
        except InputError as error:
            log.warning("refused a client at %s: %s", _peer_address(call.peer()), error)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        return str(name)

    def _read(self, client: _Client, incoming: Iterator[bytes]) -> None:
        reason = "its connection closed"
        try:
            for data in incoming:
                client.heard_s = self.now()
                self._handle(client, client.session.feed(data, client.heard_s))
        except WireError as error:
            reason = f"it broke the protocol: {error}"
        except grpc.RpcError:
            pass
        finally:
            with self._lock:
                self._streams.discard(client)
                self._remove(client, reason)
            client.outbox.close()
            client.call.cancel()

    def _handle(self, client: _Client, event: Finished | Refused | None) -> None:
        if isinstance(event, Finished):
            with self._lock:
                self._deliver(event.reply, event.timing)
                self._send_next(client)
        elif isinstance(event, Refused):
            with self._lock:
                self.refused += 1
            name = client.site.name
            log.warning("refused a reply from %s, which holds no task %r", name, event.task_id)

    def _remove(self, client: _Client, reason: str) -> None:
        """Take a client off the list, and fail its tasks."""
        with self._lock:
            if self._clients.pop(client.node_id, None) is None:
                return
            if not self._closed.is_set():
                log.warning("%s left: %s", client.site.name, reason)
            for task in [client.session.task, *(task for task, _ in client.queue)]:
                if task:
                    self._deliver(flower_internals.lost_reply(task, reason))
            client.queue.clear()
        self._news.set()

    def _watch(self) -> None:
        """Hang up on clients that have gone silent."""
        step_s = self._silence_s / frames.BEATS
        awake_s = checked_s = self.now()
        while not self._closed.wait(step_s):
            if self.now() - checked_s > self._silence_s / 2:
                awake_s = self.now()  # The server itself stood still, and has frames to read.
            checked_s = self.now()
            with self._lock:
                for client in list(self._streams):
                    if checked_s - max(client.heard_s, awake_s) > self._silence_s:
                        self._remove(client, f"no word from it for {self._silence_s:g} s")
                        client.call.cancel()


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
