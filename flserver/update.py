"""What travels between the round loop and a method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from flcommon.arrays import Arrays, apply_change

if TYPE_CHECKING:
    from flwr.app import Message

    from flcommon.sync import Declaration


@dataclass(frozen=True)
class Forecast:
    """How long a client's next task should take. A phase with nothing to go on is None."""

    s2c_s: float | None = None
    compute_s: float | None = None
    c2s_s: float | None = None
    #: Time before the task can start: what is left of one in flight, or a staggered start.
    wait_s: float = 0.0

    @property
    def task_s(self) -> float:
        """Equation 10."""
        return (self.s2c_s or 0.0) + (self.c2s_s or 0.0) + (self.compute_s or 0.0)

    @property
    def completion_s(self) -> float:
        return self.wait_s + self.task_s


@dataclass(frozen=True, eq=False)
class Update:
    """A client's sound reply."""

    client: str
    #: The global model when the task was given, and what the client made of it.
    base: Arrays
    change: Mapping[str, np.ndarray]
    examples: float
    #: Rounds since the task was given.
    staleness: int = 0
    #: The method's `version` when the task was given.
    version: int = 0
    #: Whether the round that gave the task meant to wait for it.
    awaited: bool = True
    took_s: float = 0.0
    metrics: Mapping[str, Any] = field(default_factory=dict)
    #: The client's reply, without the record that held its model.
    reply: "Message | None" = None
    #: The name of that record, and the arrays in it. Those that it lacked count as unchanged.
    key: str = "arrays"
    sent: tuple[str, ...] = ()
    #: What the client says of its training loop, and the model's arrays that it therefore left out
    #: of its reply. `base` and `change` lack those.
    declaration: "Declaration | None" = None
    left_out: Arrays = field(default_factory=dict)

    @property
    def late(self) -> bool:
        return self.staleness > 0 or not self.awaited

    @property
    def steps(self) -> int | None:
        """The count of local steps that the client reports, if it is a possible one."""
        steps = self.metrics.get("steps")
        return round(steps) if isinstance(steps, int | float) and 1 <= steps <= 1e12 else None

    def model(self) -> Arrays:
        """The client's trained model."""
        return apply_change(self.base, self.change)


@dataclass(frozen=True, eq=False)
class UpdateSum:
    """Updates that relays added up on their way."""

    #: The sum, over the clients, of their examples times each trained array that they summed.
    total: Arrays
    #: Each client's update of its other arrays, which came direct.
    direct: Sequence[Update]
