"""Policies for late updates: what becomes of a client that a round does not wait for."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from flcommon import arrays
from flcommon.arrays import Arrays
from flserver.aggregation import staleness, structure
from flserver.aggregation.aggregators import Aggregator
from flserver.methods.base import Round
from flserver.update import Update

#: A client may be left behind if its task took this many times the median of those before it.
SLOW = 1.2
#: The most data that may be left behind, as a share of all.
MOST_DATA_BEHIND = 0.4
#: A client's task was unlike its last if its change grew this much, or this share more of an
#: array is zero.
JUMP, NEW_ZEROS = 4.0, 0.02


class DropLate:
    """Throws late updates away."""

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        if not update.late:
            aggregator.add(update)
        return not update.late

    def is_surprise(self, update: Update) -> bool:
        """Whether an update shows that the round must wait for the clients it left behind."""
        return False

    def merge(self, model: Arrays, aggregator: Aggregator, round_: Round) -> Arrays:
        return aggregator.step(model, round_)

    def discard(self) -> None:
        """Forget what has been received since the last merge."""


class DropStale(DropLate):
    """Throws away only what missed its own round."""

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        return super().receive(replace(update, awaited=True), aggregator)


class MixInLate(DropLate):
    """The paper's stage 2."""

    def __init__(self, alpha_base: float, effective_alpha: Callable[[int], float]) -> None:
        self._alpha_base, self._effective_alpha = alpha_base, effective_alpha
        self._late: list[Update] = []
        self._sync_examples = 0.0

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        if super().receive(update, aggregator):
            self._sync_examples += update.examples
        else:
            self._late.append(update)
        return True

    def merge(self, model: Arrays, aggregator: Aggregator, round_: Round) -> Arrays:
        model = super().merge(model, aggregator, round_)
        late, sync_examples = self._late, self._sync_examples
        self.discard()
        alphas = [self._effective_alpha(update.staleness) for update in late]
        if not sum(alphas):
            return model
        late_examples = sum(update.examples for update in late)
        share = staleness.collective_alpha(late_examples, sync_examples, alphas, self._alpha_base)
        return staleness.mix(model, staleness.late_average(late, alphas), share)

    def discard(self) -> None:
        self._late, self._sync_examples = [], 0.0


@dataclass(frozen=True)
class _Latest:
    update: Update
    #: The share of a move of the model by which this client's change then falls. None if unknown.
    pull: float | None = None
    #: How far the stand-in was from this update, as a share of its change.
    error: float = math.inf

    def followed_by(self, update: Update) -> "_Latest":
        moves = _moves(self.update.base, update.base)
        fall = _share_of(moves, self.update.change) - _share_of(moves, update.change)
        pull = min(max(fall, 0.0), 1.0)
        missed = (
            self.update.change[n] - pull * move - update.change[n] for n, move in moves.items()
        )
        size = arrays.norm(update.change[name] for name in moves)
        return _Latest(update, pull, arrays.norm(missed) / size if size else 0.0)

    def from_model(self, model: Arrays) -> Update:
        """The update that the client would be expected to make of `model`."""
        update = self.update
        if update.base is model:
            return update
        change = dict(update.change)
        for name, move in _moves(update.base, model).items():
            trained = update.base[name] + update.change[name]
            expected = change[name] - (0.5 if self.pull is None else self.pull) * move
            # The client's zeros, and an array's one sign, hold wherever it starts.
            new = structure.keep_entries(model[name] + expected, trained)
            change[name] = np.where(update.change[name] == 0, 0, new - model[name])
        return replace(update, base=model, change=change)


def _moves(old: Arrays, new: Arrays) -> Arrays:
    """How the finite weights have moved."""
    moves = {name: arrays.difference(name, old[name], new[name]) for name in arrays.weights(new)}
    return {name: move for name, move in moves.items() if np.isfinite(move).all()}


def _share_of(moves: Arrays, change: Arrays) -> float:
    length = arrays.norm(moves.values())
    along = sum(float(np.vdot(change[name], move)) for name, move in moves.items())
    return along / length**2 if length else 0.0


class ReuseLatest(DropLate):
    """A slow client's latest update stands in for it in each round that it is still training.

    So every round has one update of every client, and each client weighs its share of the data.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Latest] = {}
        #: For each client heard in this round: its task's seconds, and its examples.
        self._heard: dict[str, tuple[float, float]] = {}
        #: Of each client's last update: its norm, and each array's share of zeros.
        self._shapes: dict[str, tuple[float, dict[str, float]]] = {}

    def can_stand_in(self, most_error: float) -> Collection[str]:
        return [client for client, latest in self._latest.items() if latest.error < most_error]

    def is_surprise(self, update: Update) -> bool:
        """An app may do something once, such as prune in round 5. No old update stands for that."""
        if not self._latest:
            self._shapes = {}
            return False
        moves = arrays.weights(update.change)
        held = [update.square(name) for name in arrays.weights(update.base) if name in update.held]
        size = math.sqrt(arrays.norm(moves.values()) ** 2 + sum(held))
        zeros = {
            n: float(np.mean(move == -update.base[n])) for n, move in moves.items() if move.size
        }
        last_size, last_zeros = self._shapes.get(update.client, (size, zeros))
        self._shapes[update.client] = size, zeros
        pruned = any(share > last_zeros.get(name, 0) + NEW_ZEROS for name, share in zeros.items())
        return pruned or size > JUMP * last_size > 0

    def _is_slow(self, update: Update) -> bool:
        if not self._heard:
            return False
        seconds, examples = zip(*self._heard.values(), strict=True)
        is_small = update.examples <= MOST_DATA_BEHIND * (update.examples + sum(examples))
        return is_small and bool(update.took_s > SLOW * median_low(seconds))

    def receive(self, update: Update, aggregator: Aggregator) -> bool:
        client, before = update.client, self._latest.pop(update.client, None)
        if not update.held and (update.late or client in self._heard or self._is_slow(update)):
            self._latest[client] = before.followed_by(update) if before else _Latest(update)
        else:
            aggregator.add(update)
        self._heard[client] = update.took_s, update.examples
        return True

    def merge(self, model: Arrays, aggregator: Aggregator, round_: Round) -> Arrays:
        for client, latest in list(self._latest.items()):
            if client in self._heard or client in round_.left_behind & round_.in_flight.keys():
                aggregator.add(latest.from_model(model))
            elif client not in round_.clients:
                del self._latest[client]
        self._heard = {}
        return super().merge(model, aggregator, round_)

    def discard(self) -> None:
        self._latest, self._heard = {}, {}
