"""FedCompass (Li et al., 2024): local steps are dealt so that clients arrive in groups."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from flserver.aggregation.momentum import ChangeSum
from flserver.errors import RunError
from flserver.methods.base import Assignments, Round
from flserver.methods.fedbuff import Buffered, StepOptions
from flserver.update import Update

log = logging.getLogger(__name__)


class CompassOptions(StepOptions):
    rate: float = Field(0.9, gt=0, description="The factor of the staleness function.")
    max_passes: float = Field(1.0, gt=0, description="Most local steps, in passes over the data.")
    min_share: float = Field(
        0.2, gt=0, le=1, description="Fewest local steps, as a share of the most."
    )
    patience: float = Field(
        1.2, ge=1, description="A group's deadline, as a multiple of its expected time."
    )


@dataclass(eq=False)
class _Group:
    expected_s: float
    latest_s: float
    due: set[str] = field(default_factory=set)
    arrived: set[str] = field(default_factory=set)
    changes: ChangeSum = field(default_factory=ChangeSum)


class FedCompass(Buffered):
    Options = CompassOptions
    options: CompassOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._groups: list[_Group] = []
        self._stragglers = ChangeSum()  # the paper's general buffer
        self._step_s: dict[str, float] = {}
        self._examples: dict[str, float] = {}
        self._max_steps = 0

    def receive(self, update: Update, round_: Round) -> bool:
        client, steps = update.client, update.steps
        if "steps" not in update.metrics and not self._step_s:
            raise RunError("fedcompass needs a client that takes 'local-steps' and reports 'steps'")
        if steps is None:
            log.warning("%s's update is dropped: it has no sound count of 'steps'", client)
            return False
        first = client not in self._step_s
        self._step_s[client] = max(update.took_s / steps, 1e-9)
        self._max_steps = self._max_steps or math.ceil(steps * self.options.max_passes)
        self._examples.setdefault(client, update.examples)
        mean_examples = sum(self._examples.values()) / len(self._examples)
        data_share = self._examples[client] / mean_examples / max(1, len(round_.clients))
        share = data_share * self.discount(update)

        group = next((group for group in self._groups if client in group.due), None)
        if first:
            alone = ChangeSum()
            alone.add(update.change, share)
            self.step(alone, 1.0)
        elif group is None:
            self._stragglers.add(update.change, share)
        else:
            group.changes.add(update.change, share)
            group.due.remove(client)
            group.arrived.add(client)
        self._close_groups(round_.now_s)
        return True

    def _close_groups(self, now_s: float) -> None:
        for group in [group for group in self._groups if not group.due or now_s >= group.latest_s]:
            self._groups.remove(group)
            if group.arrived:
                group.changes.absorb(self._stragglers)
                self._stragglers = ChangeSum()
                self.step(group.changes, 1.0)

    def next_decision_s(self) -> float:
        return min((group.latest_s for group in self._groups), default=math.inf)

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        self._close_groups(round_.now_s)
        held = {client for group in self._groups for client in group.arrived}
        free = sorted(set(idle) - held, key=lambda client: (self._step_s.get(client, 0), client))
        return {
            client: {"local-steps": self._place(client, round_.now_s)}
            if client in self._step_s
            else {}
            for client in free
        }

    def _place(self, client: str, now_s: float) -> int:
        """Put a client in the group that leaves it most steps, or in a new one."""
        step_s, most = self._step_s[client], self._max_steps
        fewest = math.ceil(most * self.options.min_share)
        for group in self._groups:
            group.due.discard(client)  # Its last task failed.
        fits = {
            group: math.floor((group.expected_s - now_s) / step_s + 1e-9) for group in self._groups
        }
        fits = {group: steps for group, steps in fits.items() if fewest <= steps <= most}
        if fits:
            group = max(fits, key=fits.__getitem__)
            group.due.add(client)
            return fits[group]
        # A new group ends when the fastest client of a present one could next arrive.
        reach_s = [
            group.expected_s + most * min(self._step_s[c] for c in members) - now_s
            for group in self._groups
            if group.expected_s > now_s and (members := group.due | group.arrived)
        ]
        steps = min(max(math.floor(max(reach_s) / step_s), fewest), most) if reach_s else most
        span_s = steps * step_s
        self._groups.append(
            _Group(now_s + span_s, now_s + span_s * self.options.patience, {client})
        )
        return steps

    def state(self) -> dict[str, Any]:
        pending = ChangeSum()
        for changes in (self._stragglers, *(group.changes for group in self._groups)):
            pending.absorb(changes)
        known = [dict(self._step_s), dict(self._examples), self._max_steps]
        return super().state() | {"pending": pending.state(), "known": known}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._stragglers.restore(state["pending"])
        self._step_s, self._examples, self._max_steps = state["known"]
