"""`tuned`'s server step: past the clients' mean, as far as the run shows to be safe.

The clients start from the point that the step reaches. The model that is evaluated and delivered
is always a mean of their trained models.
"""

import logging
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from ml_dtypes import bfloat16

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.npy import as_view
from flserver.aggregation import structure
from flserver.aggregation.aggregators import RunningMean
from flserver.aggregation.step_signs import RoundSums, Signs, read_signs, sample
from flserver.aggregation.whitening import whiten
from flserver.methods.base import Round
from flserver.update import Update

if TYPE_CHECKING:
    from flserver.aggregation.stage1 import Stage1
    from flserver.methods.tuned import TunedOptions

log = logging.getLogger(__name__)

#: The reach at first, at which a step has the length that the options give it; and the most.
FIRST_REACH, MOST_REACH = 0.7, 2.0
#: What the reach gains, or loses, for each unit of cosine between a step and the next change.
REACH_GAIN, REACH_LOSS = 1.5, 5.0
#: If the clients take back more than this share of a step, the momentum is dropped.
MOST_OVERSHOOT = 0.35
#: A step is undone if the changes or the loss grow by the first factor and the clients do not
#: go on in its direction (by this cosine), or by the second factor in any case.
SUSPECT_GROWTH, GOING_ON, MOST_GROWTH = 2.0, 0.3, 10.0
#: The newest mean's weight in the delivered model, after a round that went against the last step.
NEWEST_WEIGHT = 0.4
#: In short tasks the clients' momentum carries them on, by up to this cosine, even at the goal.
CARRIED = 0.5
#: Whitening's damping. Short tasks bear less, as their velocity sums the noise out of many changes.
DAMPING, SHORT_DAMPING = 0.1, 0.01
#: From this pull on, plain means converge quickly. Below it a step makes up half of the difference.
STRONG_PULL = 0.25
_LARGE = 2**16


class LongStep(RunningMean):
    def __init__(self, stage1: "Stage1", options: "TunedOptions") -> None:
        super().__init__(stage1)
        self._options = options
        #: The most that a step may go past the mean, in spreads of the clients' changes.
        self._reach = FIRST_REACH
        self._velocity: Arrays = {}
        self._last_change: Arrays = {}  # as samples, like the next
        self._last_step: Arrays = {}
        self._round, self._round_before = RoundSums(), RoundSums()
        self._went_past, self._sizes_compare = False, True
        self._last: Signs | None = None
        self._first_loss: float | None = None
        self._delivered: Arrays = {}
        self._squares: dict[str, float] = {}

    def add(self, update: Update) -> None:
        super().add(update)
        for name in arrays.weights(update.base):
            self._squares[name] = self._squares.get(name, 0) + update.examples * update.square(name)

    def discard(self) -> None:
        super().discard()
        self._squares = {}

    def _signs(self) -> Signs:
        return read_signs(
            self._sum, self._squares, self._updates, self._last_change, self._last_step
        )

    def _harm(self, last: Signs, round_: Round) -> str | None:
        """What shows that the last step went wrong."""
        if broken := round_.unsound.intersection(last.clients):
            return f"{min(broken)} could not train from it"
        if not (self._updates and self._sizes_compare):
            return None
        signs = self._signs()
        limit = SUSPECT_GROWTH if signs.cosine < GOING_ON else MOST_GROWTH
        # The first of a round's short tasks is the smallest, since its momentum starts from zero.
        if signs.size > limit * max(last.size, self._round_before.size * (round_.exchange > 1)):
            return f"the clients' changes grew from {last.size:.3g} to {signs.size:.3g}"
        if signs.pull and signs.cosine < 0 and signs.mean > 2 * abs(1 - signs.pull) * last.mean:
            return "the plain mean was nearer to where the clients go"
        # A loss near zero varies by any factor.
        floor = (self._first_loss or 0) / 10
        if signs.loss and last.loss is not None and signs.loss > limit * max(last.loss, floor):
            return f"the clients' loss grew from {last.loss:.3g} to {signs.loss:.3g}"
        return None

    def undo(self, round_: Round) -> Arrays | None:
        if not (self._went_past and self._last and (harm := self._harm(self._last, round_))):
            return None
        log.warning(
            "round %d trains again from the last good model; the server's step went too far: %s",
            round_.number,
            harm,
        )
        self.discard()
        self._velocity, self._last_step, self._went_past = {}, self._last_change, False
        self._reach /= 2
        return self._delivered

    def forget_sizes(self) -> None:
        self._sizes_compare = False

    def step(self, model: Arrays, round_: Round) -> Arrays:
        if not self._updates:
            return model
        signs = self._last = self._signs()
        self._sizes_compare = True
        self._first_loss = signs.loss if self._first_loss is None else self._first_loss
        changes, self._squares = self._take(), {}
        is_noisy = signs.pull is None
        overshot = signs.overshoot > (MOST_OVERSHOOT if is_noisy else 0)
        # Each old array is let go as its successor is made.
        velocity, self._velocity = {} if overshot else self._velocity, {}
        mean, extras, self._last_change = {}, {}, {}
        past, self._delivered = dict(self._delivered), {}
        newest = self._newest_weight(signs, round_)
        damping = DAMPING if round_.exchanges == 1 else SHORT_DAMPING
        for name, old in model.items():
            change = changes.take_mean(name)
            plain = mean[name] = structure.moved(name, old, change)
            self._delivered[name] = _blend(past.pop(name, plain), plain, newest)
            if 0 < arrays.square(change) < math.inf and structure.may_step_past(name, plain):
                self._last_change[name] = sample(change)
                if not overshot:
                    extras[name] = self._extra(name, change, velocity.pop(name, None), damping)
        structure.keep_ties(self._delivered, mean)
        self._adjust_reach(signs, round_)
        settles = round_.exchanges > 1 and round_.is_closing
        stepped = self._go_past(mean, extras, signs, 0 if settles else self._reach)
        self._round.add_step(self._last_step)
        return stepped

    def _newest_weight(self, signs: Signs, round_: Round) -> float:
        swings = self._last_step and signs.cosine < (CARRIED if round_.exchanges > 1 else 0)
        if not (self._options.average and signs.pull is None and swings):
            return 1.0
        return min(NEWEST_WEIGHT, 2 / round_.exchanges)  # That spans half a round, or more.

    def _adjust_reach(self, signs: Signs, round_: Round) -> None:
        """Once a round, at its last exchange."""
        if round_.exchange == 1:
            self._round, self._round_before = RoundSums(), self._round
        self._round.add_change(self._last_change, signs.size)
        if round_.exchange == round_.exchanges:
            is_whole = round_.exchanges == 1
            cosine = signs.cosine if is_whole else self._round.cosine(self._round_before)
            rate = REACH_GAIN if cosine > 0 else REACH_LOSS
            self._reach = min(max(self._reach + rate * cosine, 0.0), MOST_REACH)

    def _extra(
        self, name: str, change: np.ndarray, before: np.ndarray | None, damping: float
    ) -> np.ndarray:
        """How far a full step takes one array past the mean. What no client moved stays."""
        options = self._options
        speed = change if before is None else options.momentum * _widened(before) + change
        self._velocity[name] = _halved(speed)
        move = options.rate * (change + options.momentum * speed)
        extra = np.asarray((whiten(move, damping) if options.whiten else move) - change)
        extra[change == 0] = 0
        return _halved(extra)

    def _go_past(self, mean: Arrays, extras: Arrays, signs: Signs, reach: float) -> Arrays:
        length = arrays.norm(map(_widened, extras.values()))
        room = reach * min(length / FIRST_REACH, signs.spread)
        if signs.pull:
            room = min(room, max(1 / signs.pull - 1 / STRONG_PULL, 0) / 2 * signs.mean)
        share = room / length if length else 0
        self._went_past = share > 0
        stepped, self._last_step = dict(mean), dict(self._last_change)
        while share and extras:
            name, extra = extras.popitem()
            extra = share * _widened(extra)
            self._last_step[name] = self._last_change[name] + sample(extra)
            extra += mean[name]
            new = structure.keep_entries(extra.astype(mean[name].dtype, copy=False), mean[name])
            stepped[name] = as_view(new)
        return structure.keep_ties(stepped, mean)

    def result(self, model: Arrays) -> Arrays:
        return self._delivered or model

    def state(self) -> dict[str, Any]:
        return {
            "velocity": dict(self._velocity),
            "average": self._delivered,
            "samples": [self._last_change, self._last_step],
            "last": self._last and asdict(self._last),
            "numbers": [self._reach, self._went_past, self._first_loss],
            "round": [self._round.steps, self._round.size],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._velocity, self._delivered = state["velocity"], state["average"]
        if "numbers" in state:  # Format 1 had none.
            self._last_change, self._last_step = state["samples"]
            self._last = state["last"] and Signs(**state["last"])
            self._reach, self._went_past, self._first_loss = state["numbers"]
            self._round.steps, self._round.size = state["round"]


def _halved(array: np.ndarray) -> np.ndarray:
    """A large array as the bits of bfloat16, which is fine enough for a direction."""
    return array.astype(bfloat16).view(np.uint16) if array.size > _LARGE else array


def _widened(array: np.ndarray) -> np.ndarray:
    return array.view(bfloat16).astype(np.float32) if array.dtype == np.uint16 else array


def _blend(past: np.ndarray, new: np.ndarray, weight: float) -> np.ndarray:
    if weight == 1 or new.dtype.kind != "f":
        return new
    gap = np.subtract(arrays.finite_part(past), arrays.finite_part(new))
    return structure.keep_entries(np.asarray(new + (1 - weight) * gap, new.dtype), new)
