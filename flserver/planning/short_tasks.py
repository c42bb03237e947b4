"""Short tasks: a round's pass over the data, cut into several exchanges."""

from collections.abc import Mapping
from statistics import median_low
from typing import Any

from flserver.methods.base import Round
from flserver.update import Forecast, Update

MOST_EXCHANGES = 10
#: A usual client takes at least this many steps in a task.
LEAST_STEPS = 8
#: With k exchanges in a pass, training needs about FLOOR + (1 - FLOOR) / k of the passes.
FLOOR = 0.3
#: The count of exchanges changes only for this gain, since the server's momentum must adjust.
LEAST_GAIN = 1.05
#: To arrive with the others, a client takes between these shares of its even part of a pass.
LEAST_PART, MOST_PART = 1 / 3, 1.5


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


class ShortTasks:
    """For apps that take `local-steps` and report `steps`. A client's first task is a whole one.

    With `count` there are that many exchanges, in which all clients take even parts.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = 1
        self._fixed = count
        self._done = 0  # exchanges of this round
        self._obeyed = True
        #: Of each client's whole task.
        self._whole: dict[str, tuple[int, float]] = {}
        self._steps: dict[str, int] = {}

    def passes(self, client: str) -> float:
        return self._steps[client] / self._whole[client][0] if client in self._steps else 1.0

    def settings(self, client: str) -> dict[str, Any]:
        if client not in self._steps:
            return {}
        steps, share = self._steps[client], self.passes(client)
        # Momentum starts anew in each pass, as under stock Flower. Kept for longer, it lengthens
        # the steps past those for which the app's rate was chosen.
        return {"local-steps": steps, "task-share": share, "keep-momentum": self._done > 0}

    def plan(self, forecasts: Mapping[str, Forecast], round_: Round) -> bool:
        """Deal the steps of the next exchange. Return whether the count of exchanges changed."""
        known = {c: f for c, f in forecasts.items() if c in self._whole and f.compute_s is not None}
        pass_s = {c: (f.compute_s or 0) / self.passes(c) for c, f in known.items()}
        other_s = {c: f.task_s - (f.compute_s or 0) + f.overhead_s for c, f in known.items()}
        before = self.count
        if not (known and self._obeyed and (self._done or len(known) == len(forecasts))):
            self.count = 1
        elif not self._done:
            most = min(MOST_EXCHANGES, median_low(self._whole[c][0] for c in known) // LEAST_STEPS)
            usual_s = median_low(pass_s.values())
            self.count = self._fixed or best_count(usual_s, max(other_s.values()), most, before)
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

    def weight(self, update: Update) -> float:
        """Take note of an update. Its weight makes up for its steps, to keep its share of data."""
        client, steps = update.client, update.steps
        if update.asked_steps is None:
            if steps:
                self._whole[client] = steps, update.examples
            return update.examples
        if steps != update.asked_steps or client not in self._whole:
            self._obeyed = False
            return update.examples
        whole_steps, examples = self._whole[client]
        return examples * whole_steps / self.count / steps

    def another_exchange(self) -> bool:
        """After a merge: whether the round goes on."""
        self._done = (self._done + 1) % self.count if self._obeyed else 0
        return self._done > 0

    def state(self) -> dict[str, Any]:
        return {"short_tasks": [self.count, self._obeyed, dict(self._whole), dict(self._steps)]}

    def restore(self, state: dict[str, Any]) -> None:
        if "short_tasks" in state:
            self.count, self._obeyed, self._whole, self._steps = state["short_tasks"]
