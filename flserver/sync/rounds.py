"""A round of exchanges: its schedule, its last flush, and the model that it publishes."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

from flcommon.arrays import Arrays
from flcommon.codecs import AUTO, NONE
from flcommon.codecs.lowbit import EXACT_BITS
from flcommon.npy import as_view
from flcommon.records import from_array, to_array
from flcommon.sync import Piece
from flserver.grids.base import TimedGrid
from flserver.methods.base import Method
from flserver.results.rows import TaskRow
from flserver.sync.member import Link
from flserver.sync.pipeline import Pipeline
from flserver.sync.schedule import Schedule, coded, slow_sites

log = logging.getLogger(__name__)

_BITS = {AUTO: None, NONE: EXACT_BITS, "int8": 8, "int4": 4}


class Rounds:
    def __init__(self, grid: TimedGrid, method: Method, pipeline: Pipeline, codec: str) -> None:
        #: Whether sites may keep their changes, to send them in turns.
        self.keeps = bool(method.outer and grid.pipelines and codec in _BITS)
        #: Whether sites held the model when this round was planned.
        self.active = False
        #: Whether a call of this round ends with its change unsent.
        self.must_flush = False
        self._grid, self._method, self._pipeline = grid, method, pipeline
        self._model, self._members, self._bits = pipeline.model, pipeline.members, _BITS.get(codec)
        self._tied: dict[str, str] = {}
        self._samples, self._first_exchange = False, 0
        self._trained_s, self._coarsest = 0.0, EXACT_BITS

    @property
    def codec(self) -> str | None:
        """The coarsest of the exchanges, if they took any."""
        return None if self._coarsest == EXACT_BITS else f"int{self._coarsest}"

    def sites_hold_model(self) -> bool:
        return bool(self._model.weights)

    def paused(self) -> set[str]:
        """The sites that are in the middle of a call, and can take no other message."""
        return {name for name, m in self._members.items() if m.call and m.call.pauses}

    def plan(self, sites: Collection[str], overdue: Collection[str]) -> set[str]:
        """Set the round's schedule, and return the sites that it need not wait for."""
        pipeline, method, model = self._pipeline, self._method, self._model.weights
        sites = {*sites, *self.paused()}
        members = [m for m in self._members.values() if m.name in sites and m.declaration.kept]
        pipeline.sites, pipeline.schedule, self.active = sites, None, bool(members)
        pipeline.overdue = set(overdue)
        self._samples = any(site.name not in sites for site in self._grid.sites().values())
        pipeline.plain = method.settles and method.round_in_progress.is_closing
        self._model.newest = 1
        pausing = [m for m in members if m.declaration.pauses and m.name not in overdue]
        slow: set[str] = set()
        if method.leaves_slow_sites and not method.round_in_progress.is_closing:
            call_s = {m.name: min(m.calls_s) for m in pausing if len(m.calls_s) > 1}
            slow = slow_sites(call_s, {m.name: m.examples for m in pausing})
        paused = [m for m in members if m.call and m.call.pauses]
        usual = [m for m in pausing if m.name not in slow] or paused
        round_s = max((min(member.calls_s) for member in usual), default=0)
        for member in members:
            member.pace = round_s / min(member.calls_s) if member.name in slow else 1.0
        if not usual:
            return set()
        steps = max(usual, key=lambda member: min(member.calls_s)).declaration.steps
        if method.exchanges is None:
            pipeline.schedule = pipeline.costs.overlapping(model, steps, round_s, self._bits)
        elif method.exchanges > 1:
            bits = self._bits or pipeline.costs.finest_bits(model, round_s / method.exchanges, 4)
            pipeline.schedule = Schedule(coded(model, 1, bits), method.exchanges)
        if not pipeline.schedule and (paused or slow):  # Their loops go on only in turns.
            bits = self._bits or pipeline.costs.finest_bits(model, round_s, 4)
            pipeline.schedule = Schedule(coded(model, 1, bits), 1)
        if schedule := pipeline.schedule:
            if method.averages and not pipeline.plain:  # Over half a round.
                self._model.newest = min(2 * len(schedule.fragments) / schedule.turns, 1)
            self._coarsest = min(self._coarsest, schedule.fragments[0].bits)
            log.info(
                "round %d: %d fragments at %d bits, each every %.3g steps",
                method.round_in_progress.number,
                len(schedule.fragments),
                schedule.fragments[0].bits,
                steps * len(schedule.fragments) / schedule.turns,
            )
        return slow

    def wait_for(self, sites: frozenset[str]) -> frozenset[str]:
        self._pipeline.awaited = set(sites)
        return sites

    def round_bytes(self) -> int:
        """What a site that holds the model sends in this round; 0 if none holds it."""
        if not self.active:
            return 0
        schedule = self._pipeline.schedule or self._flush_schedule(final=False)
        size = sum(fragment.size_bytes for fragment in schedule.fragments)
        return self._grid.wire_bytes(size * schedule.turns // len(schedule.fragments))

    def has_moved(self) -> bool:
        """Whether an exchange has begun in this round."""
        return self._pipeline.count != self._first_exchange

    def present(self, record: ArrayRecord) -> ArrayRecord:
        """The round's first model, with the steps that have been taken since."""
        weights = {name: self._model.weights.get(self._tied.get(name, name)) for name in record}
        return ArrayRecord(
            {
                name: old if new is None else to_array(new.astype(from_array(old, False).dtype))
                for (name, old), new in zip(record.items(), weights.values(), strict=True)
            }
        )

    def measured(self, rows: Sequence[TaskRow]) -> Sequence[TaskRow]:
        """For the controller: rows with the time and bytes of all that their sites exchanged."""
        if not self.active:
            return rows
        number, wire_bytes = self._method.round_in_progress.number, self._grid.wire_bytes
        return [
            replace(
                row,
                round=number,
                s2c_s=member.down.sending_s(),
                c2s_s=member.up.sending_s(),
                s2c_bytes=wire_bytes(member.down.size_bytes),
                c2s_bytes=wire_bytes(member.up.size_bytes),
            )
            for row in rows
            if (member := self._members.get(row.client))
        ]

    def finish(self, before: Arrays, rows: list[TaskRow], deadline_s: float) -> list[TaskRow]:
        """After the merge of a round that began with `before`: end its exchanges, and publish them.

        Return the round's rows with what their sites' turns took.
        """
        method, pipeline, began_s = self._method, self._pipeline, self._grid.now()
        number = method.round_in_progress.number
        pipeline.awaited = {
            m.name for m in self._members.values() if m.merged_in == number and not m.call
        }
        pipeline.drain(deadline_s)
        self._adopt(before, number)
        if not self._model.weights:
            self._first_exchange = pipeline.count
            return rows
        self._trained_s += max((row.compute_s or 0 for row in rows), default=0)
        self._learn()
        final = number == method.round_in_progress.last
        if final or self.must_flush or self._samples:  # Its sites may sit the next round out.
            pipeline.schedule, pipeline.final = self._flush_schedule(final), final
            # Momentum that suits the changes of a few steps would carry a whole call's too far.
            pipeline.plain |= not self.must_flush or self._can_overlap()
            pipeline.flushes, self.must_flush = pipeline.schedule.turns, False
            self._coarsest = min(self._coarsest, pipeline.schedule.fragments[0].bits)
            pipeline.drain(deadline_s)
            self._learn()
        pipeline.schedule = None
        weights = {
            n: as_view(a.astype(before[n].dtype, copy=False))
            for n, a in self._model.weights.items()
        }
        method.publish(
            method.model | weights | {n: weights[first] for n, first in self._tied.items()}
        )
        self._first_exchange = pipeline.count
        return [self._booked(row, self._grid.now() - began_s) for row in rows]

    def averaged(self, model: Arrays) -> Arrays:
        """The published model without the swings that momentum gives it."""
        lags = self._model.lag
        if self._model.newest == 1:
            lags.clear()
        names = (name for name in model if self._tied.get(name, name) in lags)
        return model | {
            n: np.asarray(model[n] + lags[self._tied.get(n, n)].astype(model[n].dtype))
            for n in names
        }

    def _adopt(self, before: Arrays, number: int) -> None:
        """Exchange the arrays that sites have begun to keep, and add what others sent of them."""
        model, merged = self._model, self._method.model
        members = [member for member in self._members.values() if member.merged_in == number]
        kept = {name for member in members for name in member.declaration.kept}
        new = [name for name in before if name in kept - model.weights.keys()]
        for name in new:
            model.weights[name] = before[name].astype(np.promote_types(before[name].dtype, "f4"))
        # As under Flower, the replies say what the model is.
        gone = [n for n in model.weights if n not in merged or merged[n].shape != before[n].shape]
        for name in gone:
            model.drop(name)
        for member in self._members.values():
            if member.replica and (new or gone) and member not in members:
                self._pipeline.release(member, "its copy of the model is out of date")
        if members:
            self._tied = {n: first for m in members for n, first in m.declaration.tied.items()}
        for name in model.weights:
            if merged[name] is not before[name]:
                model.add_late(Piece(name, before[name].shape), merged[name] - before[name])

    def _longest_call(self) -> tuple[int, float]:
        """The most steps at which a call may pause, and the most seconds that one took."""
        members = [m for m in self._members.values() if m.declaration.kept and m.calls_s]
        steps = max((m.declaration.steps * m.declaration.pauses for m in members), default=0)
        return steps, max((member.calls_s[-1] for member in members), default=0)

    def _can_overlap(self) -> bool:
        costs, planned = self._pipeline.costs, self._method.exchanges is None
        return planned and bool(costs.overlapping(self._model.weights, *self._longest_call(), None))

    def _flush_schedule(self, final: bool) -> Schedule:
        """For an exchange after the calls. What it rounds away is made up for, but in the end."""
        costs, model = self._pipeline.costs, self._model.weights
        trained_s = self._trained_s if final else self._longest_call()[1]
        coarsest = 2 if self._can_overlap() else 4
        return costs.at_once(model, self._bits or costs.finest_bits(model, trained_s, coarsest))

    def _learn(self) -> None:
        """Take the slowest links' times for the next schedule."""
        members = [member for member in self._members.values() if member.down.messages]
        self._pipeline.costs.learn([(member.down, member.up) for member in members])
        for member in members:
            member.down, member.up = Link(), Link()

    def _booked(self, row: TaskRow, waited_s: float) -> TaskRow:
        if not (member := self._members.get(row.client)):
            return row
        down, up = map(self._grid.wire_bytes, member.unbooked)
        member.unbooked = 0, 0
        if member.name in self._pipeline.awaited and row.c2s_s is not None and not row.staleness:
            row = replace(row, c2s_s=row.c2s_s + waited_s)
        return replace(row, s2c_bytes=row.s2c_bytes + down, c2s_bytes=row.c2s_bytes + up)

    def state(self) -> dict[str, Any]:
        residual = self._model.residual.state()
        return {"residual": residual, "trained_s": self._trained_s, "coarsest": self._coarsest}

    def restore(self, state: dict[str, Any]) -> None:
        if state:
            self._model.residual.restore(state["residual"])
            self._trained_s, self._coarsest = state["trained_s"], state["coarsest"]
