"""The site's end of the stream: hosts a stock `ClientApp` in a lasting process.

The app runs in the caller's thread. Another thread keeps the connection, whatever the app does.
"""

import logging
import random
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

import grpc
from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.clientapp.typing import ClientAppCallable

from flclient.host import Host
from flclient.relay import Relay
from flcommon import connections, flower_internals, frames, wire
from flcommon.credentials import Identity, check_name, read_identity
from flcommon.flower_internals import WireError
from flcommon.frames import Headers, Kind, Welcome
from flcommon.relay import SUM_TASK, has_order
from flcommon.resumable import ResumableStream
from flcommon.wire import Arrival, Step
from hybridflow_utils.errors import InputError
from hybridflow_utils.signals import on_sigterm

log = logging.getLogger(__name__)

#: The pause before calling again doubles from the first to the longest.
FIRST_RETRY_S, RETRY_S = 0.05, 1.0
#: How long a goodbye may travel.
GOODBYE_S = 2.0


def serve(
    app: ClientAppCallable,
    server: str,
    name: str,
    node_config: UserConfig,
    keys: Path | None = None,
    insecure: bool = False,
    run_config: UserConfig | None = None,
    relay: str | None = None,
) -> None:
    """Answer the tasks of the server at HOST:PORT until it says goodbye.

    A lost connection is made again for as long as it takes, and the app keeps its state. With
    `relay`, a HOST:PORT of this machine, the site listens there and forwards for other sites.
    Raises `InputError` if the server turns this site away.
    """
    check_name(name)
    identity = read_identity(server, keys, insecure)
    if relay is not None:
        read_identity(relay, keys, insecure)
    flower_internals.claim_identity()
    context = Context(0, 0, node_config, RecordDict(), run_config or {})
    with (
        on_sigterm(lambda number, _: sys.exit(128 + number)),  # So the server gets a goodbye.
        closing(Relay(server, name, identity, relay)) as site,
        closing(_Dialer(server, name, identity, site.headers)) as dialer,
    ):
        tasks, host = _Tasks(dialer, site, context), Host(app, context)
        while (task := tasks.next()) and (reply := host.answer(task, tasks.talk)):
            tasks.answer(reply)
            del task, reply  # Or their arrays would stay during the next download.


@dataclass
class _Session:
    """What this site and one server process share. It outlives connections."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    stream: ResumableStream = field(default_factory=ResumableStream)
    decoder: wire.Decoder = field(default_factory=wire.Decoder)
    #: The latest, once the server has taken the session.
    welcome: Welcome | None = None


class _UnknownSessionError(Exception):
    """The server has restarted, or has given this site up."""


class _Tasks:
    """The server's tasks in order, with the notices by which it times them."""

    def __init__(self, dialer: "_Dialer", site: Relay, context: Context) -> None:
        self._dialer, self._site, self._context = dialer, site, context
        self._session: _Session
        self._task_id = ""
        self._failure: Callable[[str], Message]

    def next(self) -> Message | None:
        """Wait for a task for the app, and answer any other. None when the run is over."""
        while item := self._dialer.next_task():
            self._session, self._task_id, task = item[0], item[1].task_id, item[1].message
            bare = flower_internals.with_content(task, RecordDict())
            self._failure = partial(flower_internals.failed_reply, bare)
            self._context.run_id = task.metadata.run_id
            self._context.node_id = task.metadata.dst_node_id
            relayed, reply = has_order(task), self._relay(task)
            if relayed:
                self._session.stream.send(wire.notice(Step.RECEIVED, self._task_id))
            self._session.stream.send(wire.notice(Step.STARTED, self._task_id))
            if reply is None:
                return task
            self._send(reply)
        return None

    def _relay(self, task: Message) -> Message | None:
        """Do this site's part in a relayed transfer. Return the reply, if that ends the task."""
        session = self._session
        assert session.welcome
        try:
            wanted = partial(self._dialer.is_current, session)
            self._site.complete(task, wanted, session.welcome.stall_s)
            return self._site.send_summand(task) if task.metadata.message_type == SUM_TASK else None
        except ValueError as error:
            return self._failure(f"it refused the task: {error}")

    def answer(self, reply: Message) -> None:
        try:
            self._send(self._site.keep_summand(self._task_id, reply))
        except (ValueError, TypeError, KeyError) as error:
            self._send(self._failure(f"the reply cannot be sent: {error}"))

    def talk(self, reply: Message) -> Message | None:
        self.answer(reply)
        return self.next()

    def _send(self, reply: Message) -> None:
        upload = wire.encode(self._task_id, reply)
        self._session.stream.send([*wire.notice(Step.COMPUTED, self._task_id), *upload])


class _Dialer:
    """A thread that calls the server, again and again, and takes in its tasks."""

    def __init__(self, server: str, name: str, identity: Identity | None, more: Headers) -> None:
        self._server, self._name, self._identity = server, name, identity
        self._headers = [(frames.NAME_HEADER, name), *more]
        self._session = _Session()
        #: Ends with None after the server's goodbye, or with what stopped the thread.
        self._tasks: SimpleQueue[tuple[_Session, Arrival] | Exception | None] = SimpleQueue()
        self._retry_s, self._complaint = FIRST_RETRY_S, ""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_calling, daemon=True)
        self._thread.start()

    def is_current(self, session: _Session) -> bool:
        return session is self._session

    def next_task(self) -> tuple[_Session, Arrival] | None:
        """Wait for a task of the present session. None when the run is over."""
        while isinstance(item := self._tasks.get(), tuple):
            if self.is_current(item[0]):
                return item
            del item
        if item:
            self._tasks.put(item)  # A paused call may meet it first, and only fails of it.
            raise item
        return None

    def close(self) -> None:
        """Tell the server, so that it does not wait for this site to come back."""
        self._closed.set()
        self._session.stream.close(frames.goodbye("it was stopped"))
        self._thread.join(GOODBYE_S)

    def _keep_calling(self) -> None:
        try:
            while not self._call() and not self._closed.wait(self._pause_s()):
                pass
            self._tasks.put(None)
        except Exception as error:
            self._tasks.put(error)
        self._session = _Session()  # Nobody waits for the tasks that are still queued.

    def _pause_s(self) -> float:
        pause_s, self._retry_s = self._retry_s, min(2 * self._retry_s, RETRY_S)
        return pause_s * random.uniform(0.5, 1)

    def _call(self) -> bool:
        """Use one connection until it ends. Return whether the run is over."""
        session = self._session
        connection = _Connection(self._server, self._headers, self._identity, session)
        with closing(connection):
            try:
                connection.resume()
                log.info("%s joined %s", self._name, self._server)
                self._retry_s, self._complaint = FIRST_RETRY_S, ""
                self._receive(connection, session)
                connection.say_goodbye("the run is over")
                return True
            except _UnknownSessionError:
                log.warning("%s starts afresh: the server no longer waits for it", self._name)
                self._session = _Session()
            except WireError as error:
                log.warning("%s refused what the server sent: %s", self._name, error)
                connection.say_goodbye(f"it refused the task: {error}")
                self._session, self._retry_s = _Session(), RETRY_S
            except ConnectionError as error:
                if str(error) != self._complaint and not self._closed.is_set():
                    self._complaint = str(error)
                    what = f"{self._name} has no connection to {self._server}"
                    log.warning("%s, and keeps trying: %s", what, error)
        return False

    def _receive(self, connection: "_Connection", session: _Session) -> None:
        """Take in tasks until the server's goodbye."""
        while True:
            kind, body = frames.parse(connection.receive())
            if kind is Kind.GOODBYE:
                return
            if kind is not Kind.DATA:
                raise WireError(f"a {kind.name} frame out of place")
            self._queue_tasks(session, session.stream.receive(body))

    def _queue_tasks(self, session: _Session, data: memoryview) -> None:
        for item in session.decoder.feed(data):
            if isinstance(item, Arrival):
                if not has_order(item.message):  # Or its arrays are still to come.
                    session.stream.send(wire.notice(Step.RECEIVED, item.task_id))
                self._tasks.put((session, item))


class _Connection:
    """One gRPC call. A thread reads it, so that waiting for a frame can time out."""

    def __init__(
        self, server: str, headers: Headers, identity: Identity | None, session: _Session
    ) -> None:
        self._channel = connections.dial(server, identity)
        self._session = session
        self._inbox: SimpleQueue[bytes | Exception] = SimpleQueue()
        self._outgoing: SimpleQueue[Iterator[bytes]] = SimpleQueue()
        headers = [*headers, (frames.SESSION_HEADER, session.id)]
        if session.welcome:
            headers.append((frames.RECEIVED_HEADER, str(session.stream.received)))
        join = self._channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        self._call = join(self._frames(), metadata=headers)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def resume(self) -> None:
        """Wait for the welcome, and send from where it says."""
        welcome = self._session.welcome = Welcome.parse(self.receive())
        heartbeat_s = welcome.silence_s / frames.HEARTBEATS
        self._outgoing.put(self._session.stream.connect(welcome.received, heartbeat_s))

    def receive(self) -> bytes:
        timeout_s = (self._session.welcome or Welcome(frames.SILENCE_S, 0)).stall_s
        try:
            item = self._inbox.get(timeout=timeout_s)
        except Empty:
            raise ConnectionError(f"nothing arrived for {timeout_s:.3g} s") from None
        if isinstance(item, Exception):
            raise item
        return item

    def say_goodbye(self, reason: str) -> None:
        """End the session, and give the server time to hang up."""
        self._session.stream.close(frames.goodbye(reason))
        self._reader.join(GOODBYE_S)

    def close(self) -> None:
        self._session.stream.disconnect()
        self._outgoing.put(iter(()))
        self._channel.close()

    def _frames(self) -> Iterator[bytes]:
        yield from self._outgoing.get()

    def _read(self) -> None:
        with suppress(grpc.RpcError):
            for data in self._call:
                self._inbox.put(data)
        self._inbox.put(_failure(self._call.code(), self._call.details()))


def _failure(code: grpc.StatusCode, details: str) -> Exception:
    match code:
        case grpc.StatusCode.PERMISSION_DENIED:
            return InputError(f"the server refused this site: {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return InputError("the server does not run this release of HybridFLow")
        case grpc.StatusCode.NOT_FOUND:
            return _UnknownSessionError()
    return ConnectionError(details or "the server closed the connection")
