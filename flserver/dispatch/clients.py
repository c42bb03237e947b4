"""Where each client stands in the round."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any


class State(Enum):
    #: It may be given a task.
    IDLE = auto()
    #: It waits for its staggered start.
    SCHEDULED = auto()
    TRAINING = auto()
    #: It is still training past a deadline, and no round waits for it.
    OVERDUE = auto()
    #: Its update waits for enough others to be checked against.
    AT_GATE = auto()
    #: Its task failed, and it gets no other until the round is planned again.
    FAILED = auto()


class Clients:
    def __init__(self) -> None:
        #: How many tasks each client has been given.
        self.counts: dict[str, int] = {}
        self._states: dict[str, State] = {}  # of those that are not idle
        self._starts_s: dict[str, float] = {}

    def __getitem__(self, client: str) -> State:
        return self._states.get(client, State.IDLE)

    def __setitem__(self, client: str, state: State) -> None:
        self._starts_s.pop(client, None)
        self._states[client] = state
        if state is State.IDLE:
            del self._states[client]

    def which(self, *states: State) -> list[str]:
        """The clients in these states, none of which is IDLE."""
        return [client for client, state in self._states.items() if state in states]

    def schedule(self, starts_s: Mapping[str, float]) -> None:
        """Begin a plan: failed clients may try again, and idle ones wait for their start."""
        self._release(self.which(State.FAILED, State.SCHEDULED))
        for client, start_s in starts_s.items():
            if self[client] is State.IDLE:
                self[client], self._starts_s[client] = State.SCHEDULED, start_s

    def release_due(self, now_s: float) -> None:
        self._release([client for client, start_s in self._starts_s.items() if start_s <= now_s])

    def _release(self, clients: Iterable[str]) -> None:
        for client in clients:
            self[client] = State.IDLE

    def next_start_s(self) -> float:
        return min(self._starts_s.values(), default=float("inf"))

    def state(self) -> dict[str, Any]:
        return dict(self.counts)

    def restore(self, state: dict[str, Any]) -> None:
        self.counts = state
