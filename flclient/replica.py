"""A site's copy of the global model, and its own weights' distance from it.

What an upload rounds away stays in the site's weights, and so is part of its next upload. That is
error feedback with no residual to store. An upload leaves the weights only when it is committed.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from array_api_compat import array_namespace
from flwr.app import Array, ArrayRecord

from flcommon import sync
from flcommon.codecs import lowbit
from flcommon.codecs.lowbit import Tensor
from flcommon.records import from_array, to_array
from flcommon.sync import Fragment, Piece, Turn

#: A piece's bytes and bits; and 1 for a global step, or -1 for an upload that is committed.
_Change = tuple[np.ndarray, int, int]


class Replica:
    def __init__(self) -> None:
        #: The number of the last turn.
        self.turn = 0
        #: Names that stand for another array.
        self.tied: dict[str, str] = {}
        #: For each array that is trained here, between calls: its weights less the global ones.
        self.drift: dict[str, Tensor] = {}
        #: During a pause: the loop's tensors, and which of them take part.
        self.weights: Mapping[str, Tensor] = {}
        self.live: frozenset[str] = frozenset()
        #: During a call: the moves that the app's arrays have missed, being in no running loop.
        self.lag: dict[str, Tensor] | None = None
        #: Weights that have been encoded or decoded.
        self.coded = 0
        self._sent: dict[str, Array] = {}  # as they came whole
        self._moving: dict[str, Tensor] = {}  # those that take steps, in float32 or wider
        self._types: dict[str, np.dtype] = {}
        self._pending: dict[int, tuple[Fragment, np.ndarray]] = {}  # uploads, by turn

    def store(self, record: ArrayRecord) -> None:
        for name, array in record.items():
            self._moving.pop(name, None)
            self._sent[name] = array

    def record(self, names: Iterable[str], to_train: bool) -> ArrayRecord:
        """The global model. To train, it includes what this site has yet to send."""
        made: dict[str, Array] = {}
        for name in dict.fromkeys(self.tied.get(name, name) for name in names):
            if name in self._sent:
                made[name] = self._sent[name]
                continue
            values = self._moving[name]
            if to_train and name in self.drift:
                values = values + self.drift.pop(name)
            made[name] = to_array(lowbit.to_numpy(values).astype(self._types[name], copy=False))
        # A later reply may part tied arrays, and each then needs its own start.
        self.store(ArrayRecord({n: made[first] for n, first in self.tied.items() if first in made}))
        return ArrayRecord({name: made[self.tied.get(name, name)] for name in names})

    def global_weights(self, name: str, like: Tensor | None = None) -> Tensor:
        """One array of the global model, which moves to the device of `like`."""
        if name in self._sent:
            values = from_array(self._sent.pop(name), widen=False)
            self._types[name] = values.dtype
            self._moving[name] = values.astype(np.promote_types(values.dtype, np.float32))
        if like is not None and isinstance(self._moving[name], np.ndarray):
            self._moving[name] = array_namespace(like).asarray(
                self._moving[name], device=like.device
            )
        return self._moving[name]

    def pause(self, weights: Mapping[str, Tensor], live: frozenset[str]) -> None:
        """Let turns read and move these of a loop's weights."""
        self.weights, self.live = weights, live
        for name in live.intersection(self.lag or ()):
            self.global_weights(name, weights[name])
            weights[name][...] += self.take_lag(name)

    def take_lag(self, name: str) -> Tensor:
        lag, like = (self.lag or {}).pop(name, None), self._moving[name]
        return 0 if lag is None else array_namespace(like).asarray(lag, device=like.device)

    def apply(self, turn: Turn, coded: ArrayRecord) -> None:
        """Take the global model's steps, and let go of the uploads that are settled."""
        steps = [
            (each, from_array(coded[str(place)]), 1) for place, each in enumerate(turn.results)
        ]
        sent = [(*self._pending.pop(number), -1) for number in turn.committed]
        for number in turn.aborted:
            del self._pending[number]
        changes = defaultdict[Piece, list[_Change]](list)
        for fragment, whole, sign in steps + sent:
            self._ready(fragment)
            for piece, data in fragment.split(whole):
                changes[piece].append((data, fragment.bits, sign))
                if self.lag is not None and not (piece.name in self.live or piece.name in self.lag):
                    model = self._moving[piece.name]
                    self.lag[piece.name] = array_namespace(model).zeros_like(model)
        for fragment, _, _ in steps + sent:  # The pieces of two fragments may overlap.
            pieces = [piece for piece in fragment.pieces if piece in changes]
            sync.map_pieces(self._move, pieces, map(changes.pop, pieces))

    def _ready(self, fragment: Fragment) -> None:
        """Make all that the threads which code a fragment share."""
        self.coded += fragment.weights
        for name in {piece.name for piece in fragment.pieces}:
            self.global_weights(name, self.weights[name] if name in self.live else None)

    def _move(self, piece: Piece, changes: list[_Change]) -> None:
        """Add a piece's changes up first, since the weights may be bfloat16."""
        model, move = self._moving[piece.name], None
        for data, bits, sign in changes:
            change = lowbit.decode(data, piece.shape, bits, model, sign)
            if sign > 0:
                sync.take_step(model, piece, change, bits)
            if sign < 0 or self.lag is not None:
                move = change if move is None else move + change
        is_live = piece.name in self.live
        moved = self.weights if is_live else self.drift if self.lag is None else self.lag
        if move is not None and piece.name in moved:
            moved[piece.name][piece.index] += move

    def upload(self, fragment: Fragment) -> np.ndarray:
        """The fragment's change. The server asks for none that is part of a pending upload."""
        self._ready(fragment)
        parts = sync.map_pieces(
            lambda piece: lowbit.encode(self._unsent(piece), fragment.bits), fragment.pieces
        )
        data = sync.joined(parts)
        if fragment.pieces:
            self._pending[self.turn] = fragment, data
        return data

    def _unsent(self, piece: Piece) -> Tensor:
        name = piece.name
        if name in self.live:
            change = self.weights[name][piece.index] - self._moving[name][piece.index]
        elif name in self.drift:
            change = self.drift[name][piece.index]
        else:
            return np.zeros(piece.shape, np.float32)
        xp = array_namespace(change)
        return xp.astype(xp.asarray(change), xp.float32, copy=False)
