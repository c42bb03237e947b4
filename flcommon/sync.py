"""What the server and a site say to each other about a declared training loop.

The server moves a site's call of its app on in *turns*. A turn brings the global model's latest
steps, lets the loop take some steps of its own, and asks for one fragment of its change.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, NonNegativeInt

from flcommon.codecs import lowbit
from flcommon.codecs.lowbit import Shape, Tensor

#: The config record of a `Turn`, or of the `Progress` that answers it; and their coded arrays.
SYNC, CODED = "hybridflow.sync", "hybridflow.sync.coded"
#: The config record of an `Invitation` in a task, and of the `Declaration` in its reply.
DECLARED = "hybridflow.declared"
#: The one array of an upload.
UPLOAD = "upload"
_THREADED = 2**19  # weights
T = TypeVar("T")


class Piece(NamedTuple):
    """A slice of an array along one axis. With no `stop` it is the whole array."""

    name: str
    shape: Shape
    axis: int = 0
    start: int = 0
    stop: int | None = None

    @property
    def index(self) -> Any:
        cut = (*[slice(None)] * self.axis, slice(self.start, self.stop))
        return ... if self.stop is None else cut


class Fragment(NamedTuple):
    """Pieces of the model, and the bits at which their change travels."""

    pieces: tuple[Piece, ...] = ()
    bits: Literal[1, 2, 4, 8, 32] = 32

    @property
    def size_bytes(self) -> int:
        return sum(lowbit.size(piece.shape, self.bits) for piece in self.pieces)

    @property
    def weights(self) -> int:
        return sum(math.prod(piece.shape) for piece in self.pieces)

    def split(self, data: np.ndarray) -> Iterator[tuple[Piece, np.ndarray]]:
        """Each piece with its bytes. Raises ValueError if `data` is not of this fragment."""
        if data.dtype != np.uint8 or data.shape != (self.size_bytes,):
            raise ValueError(f"its fragment must be {self.size_bytes} bytes")
        for piece in self.pieces:
            size = lowbit.size(piece.shape, self.bits)
            yield piece, data[:size]
            data = data[size:]


def map_pieces(
    function: Callable[..., T], pieces: Sequence[Piece], *more: Iterable[Any]
) -> list[T]:
    """`map`, on all cores if the pieces are large."""
    if len(pieces) < 2 or sum(math.prod(piece.shape) for piece in pieces) < _THREADED:
        return list(map(function, pieces, *more))
    with ThreadPoolExecutor(os.cpu_count()) as cores:
        return list(cores.map(function, pieces, *more))


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint8), *parts])


def take_step(model: Tensor, piece: Piece, step: Tensor, bits: int) -> None:
    """Move the global model, as both ends do. What all sites set to zero becomes exactly zero."""
    values = model[piece.index]
    values += step
    if bits == lowbit.EXACT_BITS:
        values *= abs(values) > 16 * np.finfo(np.float32).eps * abs(step)


class _Record(BaseModel, frozen=True):
    def record(self) -> ConfigRecord:
        return ConfigRecord({"json": self.model_dump_json(exclude_defaults=True)})

    @classmethod
    def pop(cls, content: RecordDict, name: str) -> Self | None:
        """Take it out of a message. Raises ValueError if it is damaged."""
        record = content.pop(name, None)
        return None if record is None else cls.model_validate_json(str(record.get("json")))


class Invitation(_Record, frozen=True):
    #: The array record that is the model.
    key: str
    #: Whether the site may keep its trained arrays' change, to send it in turns.
    keep: bool = False


class Declaration(_Record, frozen=True):
    #: The arrays of the reply that the declared optimiser trains.
    trained: frozenset[str] = frozenset()
    steps: NonNegativeInt = 0
    #: The arrays that are left out of the reply: those whose change the site keeps, those that
    #: are one of these under another name, and those that did not change.
    kept: frozenset[str] = frozenset()
    tied: dict[str, str] = {}
    unchanged: frozenset[str] = frozenset()
    #: Whether the site's next call may exchange before it ends.
    pauses: bool = False

    @property
    def left_out(self) -> frozenset[str]:
        return self.kept | self.unchanged | frozenset(self.tied)


class Turn(_Record, frozen=True):
    #: Counts the turns since the site was sent the whole model, which is turn 0.
    number: NonNegativeInt = 0
    #: The global model's steps. Their bytes are in `CODED`, each under its place in this list.
    results: list[Fragment] = []
    #: The turns whose uploads have been merged, and those whose uploads never will be.
    committed: list[int] = []
    aborted: list[int] = []
    #: With a message for the app: the model's arrays, of which it has those that the site lacks.
    names: list[str] | None = None
    #: The steps to take before answering. None runs the app to its end.
    steps: NonNegativeInt | None = None
    upload: Fragment = Fragment()


class Progress(_Record, frozen=True):
    steps: NonNegativeInt = 0
    #: Whether the app has ended its call. The rest of the message is then its reply.
    ended: bool = False
