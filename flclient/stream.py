"""The client's end of the stream: hosts a stock `ClientApp` in a lasting process."""

import logging
import random
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue

import grpc
from flwr.app import Context, RecordDict, UserConfig
from flwr.clientapp.typing import ClientAppCallable

from flclient.mod import answer
from flcommon import flower_internals, frames
from flcommon.credentials import Identity, check_name, read_identity
from flcommon.flower_internals import WireError
from flcommon.frames import IncomingMessage, Kind
from flcommon.outbox import Outbox
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

RETRY_S = 1.0
_OPTIONS = [
    *frames.GRPC_OPTIONS,
    # A proxy would hide this site's address, and a retry would keep a copy of each upload.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Each attempt gets a new connection, since the last may be dead without having closed.
    ("grpc.use_local_subchannel_pool", 1),
]


def serve(
    app: ClientAppCallable,
    server: str,
    name: str,
    node_config: UserConfig,
    keys: Path | None = None,
    insecure: bool = False,
    run_config: UserConfig | None = None,
) -> None:
    """Answer the tasks of the server at HOST:PORT until it says goodbye.

    A lost connection is made again for as long as it takes, and the app keeps its state.
    Raises `InputError` if the server turns this site away.
    """
    check_name(name)
    identity = read_identity(server, keys, insecure)
    flower_internals.claim_identity()
    context = Context(0, 0, node_config, RecordDict(), run_config or {})
    complaint = ""
    while True:
        try:
            with _Connection(server, name, identity) as connection:
                wire_scale = connection.await_welcome()
                log.info("%s joined %s", name, server)
                complaint = ""
                _work(connection, app, context, wire_scale)
                return
        except (ConnectionError, WireError) as error:
            if str(error) != complaint:
                complaint = str(error)
                log.warning("%s has no connection to %s, and keeps trying: %s", name, server, error)
            time.sleep(RETRY_S * random.uniform(0.5, 1))


class _Connection:
    """One stream. A thread reads it, so that waiting for a frame can time out."""

    def __init__(self, server: str, name: str, identity: Identity | None) -> None:
        if identity:
            credentials = grpc.ssl_channel_credentials(
                identity.authority, identity.private_key, identity.certificate
            )
            self._channel = grpc.secure_channel(server, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(server, _OPTIONS)
        self.outbox = Outbox(frames.SILENCE_S)
        self._inbox: SimpleQueue[bytes | Exception] = SimpleQueue()
        join = self._channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        self._call = join(iter(self.outbox), metadata=[(frames.NAME_HEADER, name)])
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> "_Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.outbox.close()
        self._channel.close()

    def await_welcome(self) -> float:
        """Adopt the server's limit on silence, and return its wire scale."""
        wire_scale, self.outbox.silence_s = frames.parse_welcome(self.receive())
        self.outbox.put([frames.frame(Kind.BEAT)])
        return wire_scale

    def receive(self) -> bytes:
        try:
            item = self._inbox.get(timeout=self.outbox.silence_s)
        except Empty:
            raise ConnectionError(f"no word for {self.outbox.silence_s:g} s") from None
        if isinstance(item, Exception):
            raise item
        return item

    def _read(self) -> None:
        try:
            for data in self._call:
                self._inbox.put(data)
            self._inbox.put(ConnectionError("the server closed the stream"))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                self._inbox.put(InputError(f"the server refused this site: {error.details()}"))
            else:
                self._inbox.put(ConnectionError(error.details()))


def _work(
    connection: _Connection, app: ClientAppCallable, context: Context, wire_scale: float
) -> None:
    arrival: IncomingMessage | None = None
    while True:
        kind, body = frames.parse(connection.receive())
        if kind is Kind.GOODBYE and body:
            raise InputError(f"the server dismissed this site: {frames.text(body)}")
        if kind is Kind.GOODBYE:
            return
        if kind is Kind.START:
            arrival = IncomingMessage.start(body)
        elif kind is Kind.DATA and arrival:
            if arrival.add(body):
                _run_task(arrival, connection.outbox, app, context, wire_scale)
                arrival = None
        elif kind is not Kind.BEAT:
            raise WireError(f"a {kind.name} frame out of place")


def _run_task(
    arrival: IncomingMessage,
    outbox: Outbox,
    app: ClientAppCallable,
    context: Context,
    wire_scale: float,
) -> None:
    """Run the app between the two notices by which the server times the task."""
    task_id = arrival.task_id
    outbox.put([frames.frame(Kind.RECEIVED, task_id.encode())])
    task = arrival.message()
    context.run_id, context.node_id = task.metadata.run_id, task.metadata.dst_node_id
    try:
        upload = frames.encode(task_id, answer(app, task, context), wire_scale)
    except (ValueError, TypeError) as error:
        failure = flower_internals.failed_reply(task, f"the reply cannot be sent: {error}")
        upload = frames.encode(task_id, failure, wire_scale)
    outbox.put([frames.frame(Kind.COMPUTED, task_id.encode())])
    outbox.put(upload)
