"""The frames that a server and a client exchange on their stream. No I/O.

A frame is one byte of `Kind` and a body. A Flower message travels as one `START` frame and then
`DATA` frames, which carry its head (the message without its arrays' bytes), those bytes, and any
padding. Frames are cut from the arrays as they are sent, so tasks share one copy of a model.
"""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from flwr.app import Array, ArrayRecord, Message, RecordDict

from flcommon import flower_internals
from flcommon.flower_internals import WireError

SERVICE = "hybridflow.v1.Stream"
METHOD = "Join"
NAME_HEADER = "site"

CHUNK_BYTES = 256 * 2**10
MAX_HEAD_BYTES = 16 * 2**20
MAX_MESSAGE_BYTES = 2**31
#: A peer that has sent no frame for this long is taken for dead.
SILENCE_S = 60.0
#: An idle peer sends this many beats within the limit on silence.
BEATS = 6

#: Beats do the work of gRPC's keep-alive, whose pings queue behind a slow transfer and cut it.
GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK_BYTES + 1),
    ("grpc.http2.ping_timeout_ms", 2**31 - 1),
    ("grpc.settings_timeout", 2**31 - 1),
]

_SIZE = struct.Struct("!Q")
_START = struct.Struct("!32sQQQ")
_WELCOME = struct.Struct("!dd")
_ZEROS = memoryview(bytes(CHUNK_BYTES))


class Kind(IntEnum):
    """The first byte of a frame."""

    WELCOME = 1
    GOODBYE = 2
    BEAT = 3
    START = 4
    DATA = 5
    RECEIVED = 6
    COMPUTED = 7


def frame(kind: Kind, body: bytes = b"") -> bytes:
    """Put a frame together."""
    return bytes([kind]) + body


def parse(data: bytes) -> tuple[Kind, memoryview]:
    """Take a frame apart."""
    try:
        return Kind(data[0]), memoryview(data)[1:]
    except (IndexError, ValueError):
        raise WireError("unknown kind of frame") from None


def welcome(wire_scale: float, silence_s: float) -> bytes:
    """The server's first frame, with the settings that both ends share."""
    return frame(Kind.WELCOME, _WELCOME.pack(wire_scale, silence_s))


def parse_welcome(data: bytes) -> tuple[float, float]:
    """The wire scale and the limit on silence in the server's first frame."""
    kind, body = parse(data)
    if kind is not Kind.WELCOME or len(body) != _WELCOME.size:
        raise WireError("the first frame is not a welcome")
    wire_scale, silence_s = _WELCOME.unpack(body)
    if not (0 < wire_scale <= MAX_MESSAGE_BYTES and 0 < silence_s <= 86_400):
        raise WireError("the welcome holds impossible settings")
    return wire_scale, silence_s


def encode(task_id: str, message: Message, wire_scale: float) -> Iterator[bytes]:
    """The frames of a task or its reply, as the message is now. `WireError` if it is too large."""
    payloads: list[bytes] = []

    def hollow(data: bytes) -> bytes:
        payloads.append(data)
        return _SIZE.pack(len(data))

    head = flower_internals.to_bytes(_map_arrays(message, hollow))
    array_bytes = sum(map(len, payloads))
    padding = max(0, round(array_bytes * (wire_scale - 1)))
    _check_sizes(len(head), array_bytes + padding)
    start = _START.pack(task_id.encode(), len(head), array_bytes, padding)
    zeros = [_ZEROS[: padding - done] for done in range(0, padding, CHUNK_BYTES)]
    return _frames(start, [memoryview(part) for part in (head, *payloads)] + zeros)


def _frames(start: bytes, parts: Iterable[memoryview]) -> Iterator[bytes]:
    yield frame(Kind.START, start)
    pieces: list[bytes | memoryview] = [frame(Kind.DATA)]
    room = CHUNK_BYTES
    for part in parts:
        while part:
            piece, part = part[:room], part[room:]
            pieces.append(piece)
            room -= len(piece)
            if not room:
                yield b"".join(pieces)
                pieces, room = [frame(Kind.DATA)], CHUNK_BYTES
    if room < CHUNK_BYTES:
        yield b"".join(pieces)


@dataclass
class IncomingMessage:
    """A message on its way in. It holds only what has come, whatever its `START` announced."""

    task_id: str
    head_bytes: int
    array_bytes: int
    missing_bytes: int
    _buffer: io.BytesIO | None

    @classmethod
    def start(cls, body: memoryview) -> "IncomingMessage":
        """Begin with the body of a `START` frame."""
        if len(body) != _START.size:
            raise WireError("a start frame of the wrong length")
        task_id, head_bytes, array_bytes, padding = _START.unpack(body)
        _check_sizes(head_bytes, array_bytes + padding)
        total = head_bytes + array_bytes + padding
        return cls(text(task_id), head_bytes, array_bytes, total, io.BytesIO())

    def discard(self) -> None:
        """Count the bytes that follow, but keep none."""
        self._buffer = None

    def add(self, body: memoryview) -> bool:
        """Take the body of a `DATA` frame; return whether the message is whole."""
        if len(body) > self.missing_bytes:
            raise WireError("more data than was announced")
        self.missing_bytes -= len(body)
        if self._buffer:
            self._buffer.write(body[: self.head_bytes + self.array_bytes - self._buffer.tell()])
        return not self.missing_bytes

    def message(self) -> Message:
        """The whole message."""
        buffer, self._buffer = self._buffer, None
        assert buffer, "the bytes were discarded"

        def fill(size: bytes) -> bytes:
            left = self.head_bytes + self.array_bytes - buffer.tell()
            if len(size) != _SIZE.size or _SIZE.unpack(size)[0] > left:
                raise WireError("an array is larger than the data that came")
            return buffer.read(*_SIZE.unpack(size))

        buffer.seek(0)
        return _map_arrays(flower_internals.from_bytes(buffer.read(self.head_bytes)), fill)


def text(body: bytes | memoryview) -> str:
    """A peer's task id or reason, whatever its bytes."""
    return str(body, "utf-8", "replace")


def _check_sizes(head_bytes: int, body_bytes: int) -> None:
    if not 0 < head_bytes <= MAX_HEAD_BYTES:
        raise WireError(f"{head_bytes} bytes beside the arrays; the limit is {MAX_HEAD_BYTES}")
    if body_bytes > MAX_MESSAGE_BYTES:
        raise WireError(f"{body_bytes} bytes of arrays; the limit is {MAX_MESSAGE_BYTES}")


def _map_arrays(message: Message, change: Callable[[bytes], bytes]) -> Message:
    if not message.has_content():
        return message
    content = RecordDict(dict(message.content))
    for name, record in message.content.array_records.items():
        content[name] = ArrayRecord(
            {key: Array(a.dtype, a.shape, a.stype, change(a.data)) for key, a in record.items()}
        )
    return flower_internals.with_content(message, content)
