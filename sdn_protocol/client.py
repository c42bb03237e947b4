"""The training server's side of the protocol."""

import threading
from pathlib import Path
from typing import Any, Protocol, TypeVar

import zmq
from pydantic import TypeAdapter, ValidationError

from hybridflow_utils.errors import InputError
from sdn_protocol import keys as key_files
from sdn_protocol.messages import (
    MAX_REPLY_BYTES,
    Done,
    ErrorReply,
    EstimateReply,
    EstimateRequest,
    Message,
    ReportRequest,
    Request,
    Snapshot,
    SnapshotRequest,
    describe,
)

Reply = TypeVar("Reply", bound=Message)


class ControllerError(Exception):
    """The controller did not answer in time, refused the request, or answered nonsense."""


class NoReplyError(ControllerError):
    """The controller did not answer in time."""


class Controller(Protocol):
    """What the round loop needs of a controller, live or simulated."""

    def estimate(self, request: EstimateRequest) -> EstimateReply:
        """Install each client's paths and predict its transfer times."""

    def report(self, request: ReportRequest) -> None:
        """Feed measured transfer times back into the estimates."""

    def snapshot(self) -> Snapshot:
        """Return the links and hosts as the controller sees them."""


class ZmqController:
    """A controller reached over ZeroMQ. No call waits longer than `timeout_s` for its reply.

    A call that gets no reply drops its socket, so that the request is not delivered to a
    restarted controller later and a late reply is never taken for another's. Threads may share
    one instance; their calls take turns.
    """

    def __init__(
        self,
        endpoint: str,
        timeout_s: float = 5.0,
        keys: Path | None = None,
        insecure: bool = False,
    ) -> None:
        key_files.require_protection(endpoint, keys, insecure)
        self.endpoint = endpoint
        self.timeout_s = timeout_s
        self._curve: dict[int, bytes] = {}
        if keys:
            public, secret = key_files.key_pair(keys / key_files.TRAINER_SECRET)
            self._curve = {
                zmq.CURVE_PUBLICKEY: public,
                zmq.CURVE_SECRETKEY: secret,
                zmq.CURVE_SERVERKEY: key_files.public_key(keys / key_files.CONTROLLER_PUBLIC),
            }
        self._turn = threading.Lock()
        self._socket = self._connect()

    def estimate(self, request: EstimateRequest) -> EstimateReply:
        """Install each client's paths and predict its transfer times."""
        return self._ask(request, EstimateReply)

    def report(self, request: ReportRequest) -> None:
        """Feed measured transfer times back into the estimates."""
        self._ask(request, Done)

    def snapshot(self) -> Snapshot:
        """Return the links and hosts as the controller sees them."""
        return self._ask(SnapshotRequest(), Snapshot)

    def close(self) -> None:
        """Release the socket."""
        self._socket.close()

    def _connect(self) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        socket.linger = 0
        socket.maxmsgsize = MAX_REPLY_BYTES
        socket.ipv6 = "[" in self.endpoint
        socket.sndtimeo = socket.rcvtimeo = round(self.timeout_s * 1000)
        try:
            for option, key in self._curve.items():
                socket.set(option, key)
            socket.connect(self.endpoint)
        except zmq.ZMQError as error:
            socket.close()
            raise InputError(f"cannot use the controller at {self.endpoint}: {error}") from error
        return socket

    def _ask(self, request: Request, expected: type[Reply]) -> Reply:
        with self._turn:
            try:
                self._socket.send_string(request.model_dump_json())
                data = self._socket.recv_multipart()[0]
            except zmq.ZMQError as error:
                self._socket.close()
                self._socket = self._connect()
                raise NoReplyError(
                    f"no reply from {self.endpoint} within {self.timeout_s:g} s"
                ) from error
        either: Any = expected | ErrorReply
        try:
            reply: Reply | ErrorReply = TypeAdapter(either).validate_json(data)
        except ValidationError as error:
            raise ControllerError(f"bad reply from {self.endpoint}: {describe(error)}") from error
        if isinstance(reply, ErrorReply):
            raise ControllerError(reply.error)
        return reply
