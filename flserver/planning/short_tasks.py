"""Short tasks: a round's pass over the data, cut into several exchanges."""

import logging
from collections.abc import Mapping
from statistics import median_low
from typing import Any

from flserver.methods.base import Round
from flserver.update import Forecast, Update

log = logging.getLogger(__name__)

MOST_EXCHANGES = 10
#: A usual client takes at least this many steps in a task.
LEAST_STEPS = 8
#: With k exchanges in a pass, training needs about FLOOR + (1 - FLOOR) / k of the passes.
FLOOR = 0.3
#: The count of exchanges changes only for this gain, since the server's momentum must adjust.
LEAST_GAIN = 1.05
#: To arrive with the others, a client takes between these shares of its even part of a pass.
LEAST_PART, MOST_PART = 1 / 3, 1.5
#: A start-up time under this share of a whole task is taken for chance.
LEAST_START_UP = 0.05
#: After this many failures in a row, a whole task shows whether short tasks are their cause.
FAILURES = 2


def best_count(pass_s: float, exchange_s: float, most: int, present: int) -> int:
    """The exchanges in a pass that reach a target soonest, and take no longer than its compute."""

    def time_s(count: int) -> float:
        passes = FLOOR + (1 - FLOOR) / count
        return passes * (pass_s + count * exchange_s) / (LEAST_GAIN if count == present else 1)

    return min([1, *(k for k in range(2, most + 1) if k * exchange_s <= pass_s)], key=time_s)


def parts_that_arrive_together(
    compute_s: Mapping[str, float], other_s: Mapping[str, float], examples: Mapping[str, float]
) -> dict[str, float]:
    """Each client's multiple of a task that takes it `compute_s`, beside `other_s` of transfers.

    Together they go through as much data as with one such task each.
    """

    from scipy.optimize import brentq  # Slow to import, and checking a config needs none of it.

    def parts(end_s: float) -> dict[str, float]:
        fitting = {c: (end_s - other_s[c]) / max(s, 1e-9) for c, s in compute_s.items()}
        return {client: min(max(part, LEAST_PART), MOST_PART) for client, part in fitting.items()}

    def surplus(end_s: float) -> float:
        return sum(examples[client] * (part - 1) for client, part in parts(end_s).items())

    latest_s = max(other_s.values()) + 2 * max(*compute_s.values(), 1e-9)
    return parts(brentq(surplus, 0, latest_s))


class StartUpTimes:
    """What a client spends on a task of any length, as when its app loads its data in each."""

    def __init__(self) -> None:
        self.whole_s: dict[str, float] = {}
        #: Each client's last short tasks: their share of a whole one, and their seconds.
        self.short: dict[str, list[tuple[float, float]]] = {}

    def add(self, client: str, share: float, compute_s: float | None) -> None:
        if compute_s is not None and share == 1:
            self.whole_s[client] = compute_s
        elif compute_s is not None and share < 1:
            self.short[client] = [*self.short.get(client, [])[-2:], (share, compute_s)]

    def seconds(self, client: str) -> float:
        """Zero unless several short tasks in a row were clearly longer than their share."""
        whole_s, short = self.whole_s.get(client, 0), self.short.get(client, [])
        least_s = min([whole_s, *((s - share * whole_s) / (1 - share) for share, s in short)])
        return least_s if len(short) > 1 and least_s > LEAST_START_UP * whole_s else 0.0


class ShortTasks:
    """For apps that take `local-steps` and report `steps`. A client's first task is a whole one.

    With `count` there are that many exchanges, in which all clients take even parts.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = 1
        self._fixed = count
        self._merged_count = 1  # `count` at the last merge
        self._done = 0  # exchanges of this round
        self._obeyed = True
        #: Whether the last exchange was undone, which leaves the clients' momentum misdirected.
        self.was_undone = False
        #: Whether an update of this exchange is of less than a whole task, for all that is known.
        self._is_cut = False
        #: Of each client's whole task.
        self._whole: dict[str, tuple[int, float]] = {}
        self._steps: dict[str, int] = {}
        #: Each client's failures in a row, from a short task on.
        self._failures: dict[str, int] = {}
        self._start_up = StartUpTimes()

    @property
    def has_new_length(self) -> bool:
        """Whether this exchange's tasks are of another length than the last merged ones."""
        return self.count != self._merged_count

    def passes(self, client: str) -> float:
        return self._steps[client] / self._whole[client][0] if client in self._steps else 1.0

    def settings(self, client: str) -> dict[str, Any]:
        if client not in self._steps:
            return {}
        # Momentum starts anew in each pass, as under stock Flower. Kept for longer, it lengthens
        # the steps past those for which the app's rate was chosen. After a failure it may be NaN.
        keep = self._done > 0 and not self.was_undone and client not in self._failures
        steps, share = self._steps[client], self.passes(client)
        return {"local-steps": steps, "task-share": share, "keep-momentum": keep}

    def plan(self, forecasts: Mapping[str, Forecast], round_: Round) -> bool:
        """Deal the steps of the next exchange. Return whether the count of exchanges changed."""
        known = {c: f for c, f in forecasts.items() if c in self._whole and f.compute_s is not None}
        pass_s = {c: (f.compute_s or 0) / self.passes(c) for c, f in known.items()}
        other_s = {c: f.task_s - (f.compute_s or 0) + f.overhead_s for c, f in known.items()}
        start_up_s = {client: s for client in known if (s := self._start_up.seconds(client))}
        for client, seconds in start_up_s.items():
            pass_s[client] = self._start_up.whole_s[client] - seconds
            other_s[client] += seconds
        before = self.count
        on_trial = any(self._failures.get(client) == FAILURES for client in known)
        if on_trial or not (self._obeyed and known and len(known) == len(forecasts)):
            self.count = 1
        elif not self._done:
            self.count = self._fixed or self._best_count(pass_s, other_s)
        elif start_up_s and not self._fixed and self._best_count(pass_s, other_s) == 1:
            self.count = 1
        round_.exchange, round_.exchanges = min(self._done + 1, self.count), self.count
        parts = dict.fromkeys(known, 1.0)
        if self.count > 1 and not (self._fixed or round_.is_closing):
            even_s = {client: seconds / self.count for client, seconds in pass_s.items()}
            examples = {client: self._whole[client][1] for client in known}
            parts = parts_that_arrive_together(even_s, other_s, examples)
        self._steps = {
            client: max(1, round(part * self._whole[client][0] / self.count))
            for client, part in parts.items()
            if self.count > 1
        }
        return self.count != before

    def _best_count(self, pass_s: Mapping[str, float], other_s: Mapping[str, float]) -> int:
        steps = {client: self._whole[client][0] for client in pass_s}
        usual_s = median_low(pass_s.values())
        most = min(MOST_EXCHANGES, median_low(steps.values()) // LEAST_STEPS)
        # A task has at least one step, and one slow step in every exchange may outlast a round.
        round_s = max(usual_s, LEAST_PART * max(pass_s.values()))
        step_s = max(pass_s[client] / steps[client] for client in steps)
        if most * step_s > round_s:
            most = int(round_s / step_s)
        return best_count(usual_s, max(other_s.values()), most, self.count)

    def weight(self, update: Update) -> float:
        """An update's weight makes up for its steps, to keep its share of the data."""
        steps = update.steps
        if not steps or steps != update.asked_steps or update.client not in self._whole:
            return update.examples
        whole_steps, examples = self._whole[update.client]
        # A smaller count may be that of the examples in this task; a larger one is of new data.
        examples = max(examples, update.examples) if steps < whole_steps else examples
        return examples * whole_steps / self.count / steps

    def received(self, update: Update) -> None:
        client, steps, asked = update.client, update.steps, update.asked_steps
        failures = self._failures.pop(client, 0)
        if asked is None:
            if steps:
                self._whole[client] = steps, update.examples
                self._start_up.add(client, 1, update.compute_s)
            if failures == FAILURES:
                self._give_up(f"{client} fails in short tasks, and not in a whole one")
            return
        whole_steps = self._whole[client][0] if client in self._whole else None
        self._is_cut |= steps != whole_steps
        if whole_steps and steps == asked:
            self._start_up.add(client, asked / whole_steps, update.compute_s)
        else:
            self._steps.pop(client, None)
            self._give_up(f"{client} was asked for {asked} local-steps, and reports {steps} steps")

    def _give_up(self, reason: str) -> None:
        if self._obeyed:
            log.info("each round is one whole task from now on: %s", reason)
        self._obeyed = False

    def is_void(self, round_: Round) -> bool:
        """Before a merge: whether the exchange must be thrown away, for one of whole tasks."""
        for client in round_.unsound & (self._steps.keys() | self._failures.keys()):
            self._failures[client] = self._failures.get(client, 0) + 1
        is_cut, self._is_cut = self._is_cut, False
        if self._obeyed or self.count == 1:
            return False
        self.count = round_.exchange = round_.exchanges = 1
        return is_cut

    def another_exchange(self) -> bool:
        """After a merge: whether the round goes on."""
        self._merged_count, self.was_undone = self.count, False
        self._done = (self._done + 1) % self.count if self._obeyed else 0
        return self._done > 0

    def state(self) -> dict[str, Any]:
        return {
            "short_tasks": [self.count, self._obeyed, dict(self._whole), dict(self._steps)],
            "start_up": [dict(self._start_up.whole_s), dict(self._start_up.short)],
            "failures": dict(self._failures),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if "short_tasks" in state:
            self.count, self._obeyed, self._whole, self._steps = state["short_tasks"]
        self._start_up.whole_s, self._start_up.short = state.get("start_up", ({}, {}))
        self._failures, self._merged_count = state.get("failures", {}), self.count
