"""Flower messages and notices as the bytes of a `ResumableStream`. No I/O.

A notice is one byte of `Step` and a task id. A message follows a `MESSAGE` notice: three sizes,
its head (the message without its arrays' bytes), those bytes, and any padding. The sender queues
the arrays' own bytes, and the receiver writes each piece into the array that it belongs to.
"""

import io
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from enum import IntEnum

from flwr.app import Array, ArrayRecord, Message, RecordDict

from flcommon import flower_internals, frames, memory
from flcommon.flower_internals import WireError
from flcommon.padding import padded
from flcommon.resumable import Part, Zeros

#: The limit of Protocol Buffers. Arrays are no part of the head, and have none.
MAX_HEAD_BYTES = 2**31 - 1
#: Memory is checked before a message of this size, and again after each such stretch of it.
CHECK_BYTES = 16 * 2**20
#: Parsing holds a head's bytes, its Protocol Buffers form and its values.
_HEAD_COPIES = 3

_NOTICE = struct.Struct("!B32s")
_SIZES = struct.Struct("!QQQ")
_SIZE = struct.Struct("!q")


class Step(IntEnum):
    """What a notice says of a task, in the order in which a site sends them."""

    RECEIVED = 1
    STARTED = 2
    COMPUTED = 3
    MESSAGE = 4


@dataclass(frozen=True)
class Notice:
    step: Step
    task_id: str


@dataclass(frozen=True)
class Arrival:
    """A whole task or reply."""

    task_id: str
    message: Message


class TooLargeError(WireError):
    """A message does not fit in the receiver's memory."""


def notice(step: Step, task_id: str) -> list[Part]:
    return [memoryview(_NOTICE.pack(step, task_id.encode()))]


def encode(task_id: str, message: Message) -> list[Part]:
    """A task or its reply, as the message is now. Raises `WireError` if its head is too large."""
    payloads: list[bytes] = []
    if message.has_content():
        content = RecordDict(dict(message.content))
        for name, record in message.content.array_records.items():
            content[name] = strip(record)
            payloads += [array.data for array in record.values()]
        message = flower_internals.with_content(message, content)
    head = flower_internals.to_bytes(message)
    _check_head(len(head))
    array_bytes = sum(map(len, payloads))
    padding = padded(array_bytes) - array_bytes
    sizes = _SIZES.pack(len(head), array_bytes, padding)
    parts = [memoryview(part) for part in (sizes, head, *payloads)]
    return [*notice(Step.MESSAGE, task_id), *parts, Zeros(padding)]


def strip(record: ArrayRecord) -> ArrayRecord:
    """A record whose arrays hold their size and shape in place of their data.

    The shape goes there since Flower's Protocol Buffers give a dimension only 31 bits.
    """
    stripped = ArrayRecord()
    for name, array in record.items():
        numbers = b"".join(map(_SIZE.pack, (len(array.data), *array.shape)))
        stripped[name] = Array(array.dtype, (), array.stype, numbers)
    return stripped


def restore_shapes(arrays: list[Array], total_bytes: int) -> list[int]:
    """Give stripped arrays their shapes, and return their sizes, which must add up."""
    sizes = []
    for array in arrays:
        if not array.data or len(array.data) % _SIZE.size:
            raise WireError("an array has no size and shape")
        size, *shape = (number for (number,) in _SIZE.iter_unpack(array.data))
        array.shape = tuple(shape)
        sizes.append(size)
    if sum(sizes) != total_bytes or min(sizes, default=0) < 0:
        raise WireError("the arrays' sizes do not add up to their data")
    return sizes


class Decoder:
    """Turns a stream's bytes, however they are cut, into notices and messages.

    It holds only what has come, whatever size was announced. It is of no use after a `WireError`.
    """

    def __init__(self) -> None:
        # Two objects, so that no reference cycle keeps half a message alive.
        self._parser = _Parser()
        self._items = self._parser.items()

    def feed(self, data: memoryview) -> Iterator[Notice | Arrival]:
        """What these bytes complete."""
        self._parser.data = data
        while item := next(self._items):
            yield item

    def discard(self) -> None:
        """Skip the message whose `MESSAGE` notice was the last item."""
        self._parser.discarding = True


class _Parser:
    def __init__(self) -> None:
        self.data = memoryview(b"")
        self.discarding = False
        self._needed_bytes = self._unchecked_bytes = 0

    def items(self) -> Iterator[Notice | Arrival | None]:
        """Yields None whenever it needs more bytes."""
        while True:
            step, task_id = _NOTICE.unpack((yield from self._read(_NOTICE.size)))
            if not min(Step) <= step <= max(Step):
                raise WireError("unknown kind of notice")
            self.discarding = False
            yield Notice(Step(step), frames.text(task_id))
            if step != Step.MESSAGE:
                continue
            sizes = _SIZES.unpack((yield from self._read(_SIZES.size)))
            if self.discarding:
                yield from self._skip(sum(sizes))
            else:
                yield Arrival(frames.text(task_id), (yield from self._message(*sizes)))

    def _message(
        self, head_bytes: int, array_bytes: int, padding: int
    ) -> Generator[None, None, Message]:
        _check_head(head_bytes)
        self._needed_bytes = _HEAD_COPIES * head_bytes + array_bytes
        self._check_memory()
        message = flower_internals.from_bytes((yield from self._read(head_bytes)))
        records = message.content.array_records.values() if message.has_content() else ()
        arrays = [array for record in records for array in record.values()]
        for array, size in zip(arrays, restore_shapes(arrays, array_bytes), strict=True):
            array.data = yield from self._read(size)
        self._needed_bytes = 0
        yield from self._skip(padding)
        return message

    def _read(self, size: int) -> Generator[None, None, bytes]:
        buffer = io.BytesIO()  # It grows in place, and `getvalue` does not copy.
        while buffer.tell() < size:
            written = buffer.write((yield from self._next(size - buffer.tell())))
            self._needed_bytes -= written
            self._unchecked_bytes += written
            if self._unchecked_bytes >= CHECK_BYTES:  # Other uploads take memory too.
                self._check_memory()
        return buffer.getvalue()

    def _skip(self, size: int) -> Iterator[None]:
        while size:
            size -= len((yield from self._next(size)))

    def _next(self, limit: int) -> Generator[None, None, memoryview]:
        while not self.data:
            yield None
        piece, self.data = self.data[:limit], self.data[limit:]
        return piece

    def _check_memory(self) -> None:
        self._unchecked_bytes = 0
        if self._needed_bytes >= CHECK_BYTES and (lack := memory.shortage(self._needed_bytes)):
            raise TooLargeError(f"the message {lack}")


def _check_head(size: int) -> None:
    if size > MAX_HEAD_BYTES:
        raise WireError(f"{size} bytes beside the arrays; the limit is {MAX_HEAD_BYTES}")
