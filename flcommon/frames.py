"""The frames on a connection between two peers, and the headers that open it. No I/O.

A frame is one byte of `Kind` and a body. `DATA` frames carry a `ResumableStream`.
"""

import struct
from dataclasses import astuple, dataclass
from enum import IntEnum

from flcommon.flower_internals import MAX_REASON, WireError

SERVICE = "hybridflow.v4.Stream"
METHOD = "Join"
#: The caller's name; a random id of its session; and, once it has been welcomed to that session,
#: how many bytes of it have reached the caller.
NAME_HEADER, SESSION_HEADER, RECEIVED_HEADER = "site", "session", "received"
Headers = list[tuple[str, str | bytes]]

CHUNK_BYTES = 256 * 2**10
#: How long a session outlives its connection, at least.
SILENCE_S = 60.0
#: An idle peer sends this many heartbeats within that time.
HEARTBEATS = 12
#: A connection is taken for dead after this many missed heartbeats.
MISSED_HEARTBEATS = 4

POSITION = struct.Struct("!Q")
_WELCOME = struct.Struct("!dQ")

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", 1 + POSITION.size + CHUNK_BYTES),
    ("grpc.settings_timeout", 2**31 - 1),  # A setting can queue behind a slow transfer.
]


class Kind(IntEnum):
    """The first byte of a frame."""

    WELCOME = 1
    #: Ends the session. Its body is the reason, if any.
    GOODBYE = 2
    #: How many bytes have arrived, then the stream's next bytes. With none it is a heartbeat.
    DATA = 3


def parse(data: bytes) -> tuple[Kind, memoryview]:
    """Take a frame apart."""
    try:
        return Kind(data[0]), memoryview(data)[1:]
    except (IndexError, ValueError):
        raise WireError("unknown kind of frame") from None


def goodbye(reason: str = "") -> bytes:
    return bytes([Kind.GOODBYE]) + reason[:MAX_REASON].encode()


def text(body: bytes | memoryview) -> str:
    """A peer's task id or reason, whatever its bytes."""
    return str(body[:MAX_REASON], "utf-8", "replace")


@dataclass(frozen=True)
class Welcome:
    """The server's first frame: the settings that both ends share, and where to resume."""

    silence_s: float
    received: int

    @property
    def stall_s(self) -> float:
        """After this long without a frame, a site calls again."""
        return self.silence_s * MISSED_HEARTBEATS / HEARTBEATS

    def frame(self) -> bytes:
        return bytes([Kind.WELCOME]) + _WELCOME.pack(*astuple(self))

    @classmethod
    def parse(cls, data: bytes) -> "Welcome":
        kind, body = parse(data)
        if kind is not Kind.WELCOME or len(body) != _WELCOME.size:
            raise WireError("the first frame is not a welcome")
        welcome = cls(*_WELCOME.unpack(body))
        if not 0 < welcome.silence_s <= 86_400:
            raise WireError("the welcome holds impossible settings")
        return welcome
