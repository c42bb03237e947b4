"""One exchange of one fragment: a transaction that is committed or aborted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

import numpy as np

from flcommon import sync
from flcommon.arrays import Arrays
from flcommon.codecs import lowbit
from flcommon.sync import Fragment, Piece
from flserver.aggregation.outer_step import Directions, OuterStep

#: An exchange waits this many times as long as half of its sites took, and at least this long.
PATIENCE, LEAST_PATIENCE_S = 4, 10.0


class Upload:
    """A site's coded change. Raises ValueError if it is not that of the fragment."""

    def __init__(
        self, fragment: Fragment, data: np.ndarray, share: float, settle: Callable[[bool], None]
    ) -> None:
        #: Notes, for its site's next turn, whether it was committed.
        self.settle = settle
        self.share, self._bits, self._parts = share, fragment.bits, dict(fragment.split(data))
        squares = (lowbit.square(own, p.shape, self._bits) for p, own in self._parts.items())
        #: The root mean square of its values.
        self.size = math.sqrt(sum(squares) / fragment.weights)
        if not math.isfinite(self.size):
            raise ValueError("it holds NaN or infinite values")

    def weighted(self, piece: Piece) -> np.ndarray:
        data = self._parts[piece]
        return np.asarray(lowbit.decode(data, piece.shape, self._bits, data, self.share))


@dataclass
class GlobalModel:
    """The arrays that are exchanged in fragments, as the sites hold them."""

    outer: OuterStep
    weights: Arrays = field(default_factory=dict)
    #: What the steps' coding has rounded away, which the next ones carry.
    residual: Directions = field(default_factory=Directions)
    #: Weighted changes that came outside an exchange, and join the next.
    late: Arrays = field(default_factory=dict)
    #: A running average of the weights, less the weights; and the newest one's share in it.
    lag: Directions = field(default_factory=Directions)
    newest: float = 1.0

    def drop(self, name: str) -> None:
        for store in (self.weights, self.residual, self.late, self.lag, self.outer.velocity):
            store.pop(name, None)

    def add_late(self, piece: Piece, change: np.ndarray) -> None:
        if piece.name not in self.late:
            self.late[piece.name] = np.zeros(self.weights[piece.name].shape, np.float32)
        self.late[piece.name][piece.index] += change


@dataclass(eq=False)
class Exchange:
    """Until `commit` succeeds it changes nothing, on the server or at any site."""

    fragment: Fragment
    began_s: float
    #: Whether its step is the plain mean; and whether that ends the run, so that nothing is owed.
    plain: bool = False
    final: bool = False
    #: The sites that have yet to answer, out of how many, and when it stops waiting for them.
    waiting: set[str] = field(default_factory=set)
    asked: int = 0
    patient_until_s: float = math.inf
    uploads: dict[str, Upload] = field(default_factory=dict)

    def stop_waiting_for(self, site: str, now_s: float) -> None:
        self.waiting.discard(site)
        if len(self.waiting) <= self.asked // 2:
            patience_s = max(PATIENCE * (now_s - self.began_s), LEAST_PATIENCE_S)
            self.patient_until_s = min(self.patient_until_s, self.began_s + patience_s)

    def usual_size(self) -> float:
        return median_low([upload.size for upload in self.uploads.values()] or [0])

    def commit(self, model: GlobalModel) -> np.ndarray | None:
        """Step the model, and return the step's bytes. None if it is not finite, and aborted."""
        pieces = self.fragment.pieces
        stores = model.outer.velocity, model.residual
        before = [[s.like(p.name, model.weights[p.name])[p.index] for s in stores] for p in pieces]
        after = sync.map_pieces(partial(self._propose, model), pieces, *zip(*before, strict=True))
        data = [proposal[0] for proposal in after]
        squares = (
            lowbit.square(d, p.shape, self.fragment.bits) for d, p in zip(data, pieces, strict=True)
        )
        if not math.isfinite(sum(squares)):
            return None
        for piece, kept, (_, step, *new) in zip(pieces, before, after, strict=True):
            sync.take_step(model.weights[piece.name], piece, step, self.fragment.bits)
            kept[0][...], kept[1][...] = new
            if model.newest < 1:
                lag = model.lag.like(piece.name, model.weights[piece.name])[piece.index]
                lag[...] = (1 - model.newest) * (lag.astype(np.float32) - step)
            if piece.name in model.late:
                model.late[piece.name][piece.index] = 0
        return sync.joined(data)

    @np.errstate(all="ignore")
    def _propose(
        self, model: GlobalModel, piece: Piece, velocity: np.ndarray, residual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """A piece's coded step, that decoded, and its next velocity and residual."""
        step, mean_square = np.zeros(piece.shape, np.float32), 0.0
        for _, upload in sorted(self.uploads.items()):
            change = upload.weighted(piece)
            step += change
            mean_square += float(np.vdot(change, change)) / upload.share
        if piece.name in model.late:
            step += model.late[piece.name][piece.index]
        if not self.plain:
            step, velocity = model.outer.propose(step, mean_square, velocity)
        if not self.final:
            step = np.asarray(step + residual.astype(np.float32))
        data = lowbit.encode(step, self.fragment.bits)
        rounded = lowbit.decode(data, piece.shape, self.fragment.bits, step)
        return (
            data,
            rounded,
            velocity.astype(residual.dtype),
            (step - rounded).astype(residual.dtype),
        )
