"""A two-way byte stream that outlives its connections. Both ends are alike, and it does no I/O.

Each end counts the bytes that it has received and tells the other, which keeps the rest. A new
connection starts from those counts, so each byte arrives once and in order. What is queued is
never copied: frames are cut from it as the network takes them.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from flcommon.flower_internals import WireError
from flcommon.frames import CHUNK_BYTES, POSITION, Kind

#: A reset loses the frame that is under way. So frames start at this size on each connection,
#: and grow to a share of what it has carried.
_FIRST_CHUNK_BYTES, _CHUNK_SHARE = 8 * 2**10, 16
#: Parts up to this size are not held up by a large one in their frame, since notices are timed.
_SMALL_BYTES = 64


@dataclass(frozen=True)
class Zeros:
    """Padding, which takes no memory until it is sent."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "Zeros":
        return Zeros(len(range(self.size)[part]))


Part = memoryview | Zeros
_P = TypeVar("_P", memoryview, Part)


class ResumableStream:
    """One end of the stream. Any thread may send; one at a time may receive."""

    def __init__(self) -> None:
        #: The bytes that have arrived, from which the peer is to resume.
        self.received = 0
        self._changed = threading.Condition()
        self._unsent: deque[Part] = deque()
        self._unacknowledged: deque[Part] = deque()
        self._acknowledged = 0
        self._connection: object | None = None
        self._last_frame: bytes | None = None

    def send(self, parts: Iterable[Part]) -> None:
        """Queue bytes, with or without a connection."""
        with self._changed:
            self._unsent.extend(part for part in parts if len(part))
            self._changed.notify_all()

    def receive(self, body: memoryview) -> memoryview:
        """The stream's next bytes, from the body of a `DATA` frame of the latest connection."""
        if len(body) < POSITION.size:
            raise WireError("a data frame is too short")
        with self._changed:
            self._acknowledge(self._unacknowledged, *POSITION.unpack_from(body))
            self.received += len(body) - POSITION.size
        return body[POSITION.size :]

    def connect(self, peer_received: int, heartbeat_s: float) -> Iterator[bytes]:
        """The frames for a new connection. Those of the last one end."""
        with self._changed:
            if peer_received < self._acknowledged:
                raise WireError("it asks for bytes that it has acknowledged")
            self.disconnect()
            self._acknowledge(self._unsent, peer_received)
            self._connection = connection = object()
        return self._frames(connection, heartbeat_s)

    def disconnect(self) -> None:
        """End the present connection's frames."""
        with self._changed:
            self._connection = None
            self._unsent.extendleft(reversed(self._unacknowledged))
            self._unacknowledged.clear()
            self._changed.notify_all()

    def close(self, last_frame: bytes) -> None:
        """Send no more data: this connection and any later one end with `last_frame`."""
        with self._changed:
            self._last_frame = last_frame
            self._changed.notify_all()

    def _acknowledge(self, parts: deque[Part], position: int) -> None:
        size = position - self._acknowledged
        self._acknowledged += sum(map(len, take(parts, size)))
        if self._acknowledged != position:
            raise WireError("it acknowledges bytes that were not sent")

    def _frames(self, connection: object, heartbeat_s: float) -> Iterator[bytes]:
        carried = 0
        while True:
            with self._changed:
                if self._connection is connection and not (self._unsent or self._last_frame):
                    self._changed.wait(heartbeat_s)
                if self._connection is not connection:
                    return
                if self._last_frame:
                    break
                frame = self._cut(min(CHUNK_BYTES, _FIRST_CHUNK_BYTES + carried // _CHUNK_SHARE))
            carried += len(frame)
            yield frame
        yield self._last_frame

    def _cut(self, size: int) -> bytes:
        small = sum(takewhile(lambda n: n <= _SMALL_BYTES, map(len, self._unsent)))
        pieces = take(self._unsent, min(size, small or size))
        self._unacknowledged.extend(pieces)
        data = (bytes(len(piece)) if isinstance(piece, Zeros) else piece for piece in pieces)
        return b"".join([bytes([Kind.DATA]), POSITION.pack(self.received), *data])


def take(parts: deque[_P], size: int) -> list[_P]:
    """Remove up to `size` bytes from the front."""
    taken = []
    while parts and size > 0:
        part = parts.popleft()
        if len(part) > size:
            parts.appendleft(part[size:])
            part = part[:size]
        taken.append(part)
        size -= len(part)
    return taken
