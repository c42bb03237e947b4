"""The ZeroMQ socket that the training server talks to."""

import logging
import select
from collections.abc import Callable
from typing import NoReturn

import zmq
from zmq.utils import z85

from controller.config import ControllerConfig
from hybridflow_utils.errors import InputError
from sdn_protocol import keys
from sdn_protocol.messages import MAX_REQUEST_BYTES, ErrorReply, Message

log = logging.getLogger(__name__)

# A request a little too large is told so; far beyond that, ZeroMQ hangs up without reading it.
MAX_READ_BYTES = 4 * MAX_REQUEST_BYTES


class Endpoint:
    """A bound REP socket, with CURVE and a list of allowed keys where the config has keys."""

    def __init__(self, config: ControllerConfig) -> None:
        self._context = zmq.Context()
        self._requests = self._context.socket(zmq.REP)
        self._requests.maxmsgsize = MAX_READ_BYTES
        self._requests.rcvhwm = self._requests.sndhwm = 4
        self._requests.ipv6 = "[" in config.listen
        self._handshakes = self._context.socket(zmq.REP)
        self._handshakes.bind("inproc://zeromq.zap.01")
        self._allowed: set[bytes] = set()
        try:
            if config.keys:
                self._allowed = keys.allowed_keys(config.keys)
                _, secret = keys.key_pair(config.keys / keys.CONTROLLER_SECRET)
                self._requests.curve_secretkey = secret
                self._requests.curve_server = True
                self._requests.zap_domain = b"hybridflow"
            self._requests.bind(config.listen.replace("//localhost:", "//127.0.0.1:"))
        except (zmq.ZMQError, InputError) as error:
            self._context.destroy(linger=0)
            raise InputError(f"cannot listen on {config.listen}: {error}") from error

    def serve(self, answer: Callable[[bytes], Message]) -> NoReturn:
        """Answer requests one after another."""
        while True:
            frames = _receive(self._requests)
            if len(frames) == 1:
                reply = answer(frames[0])
            else:
                reply = ErrorReply(error="a request is one JSON object in one frame")
            self._requests.send_string(reply.model_dump_json())

    def authenticate(self) -> NoReturn:
        """Answer ZeroMQ's question about each new peer (ZAP, RFC 27).

        pyzmq's own authenticator needs an asyncio thread, which eventlet does not allow.
        """
        while True:
            version, sequence, _, address, _, mechanism, *credentials = _receive(self._handshakes)
            allowed = mechanism == b"CURVE" and z85.encode(credentials[0]) in self._allowed
            if not allowed:
                log.warning("refused %s: its key is not allowed", address.decode())
            status = b"200" if allowed else b"400"
            self._handshakes.send_multipart([version, sequence, status, b"", b"", b""])


def _receive(socket: zmq.Socket[bytes]) -> list[bytes]:
    """Wait in `select`, which blocks just the calling thread, be it green or native."""
    while not socket.poll(0):
        select.select([socket.fileno()], [], [], 1.0)
    return socket.recv_multipart()
