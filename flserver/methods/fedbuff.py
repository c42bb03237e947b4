"""FedBuff (Nguyen et al., 2022)."""

from typing import Any

from pydantic import Field

from flcommon.arrays import Arrays, apply_change
from flserver.aggregation import momentum
from flserver.aggregation.staleness import decay
from flserver.aggregation.structure import keep_structure
from flserver.methods.base import Continuous, Round
from flserver.update import Update
from hybridflow_utils.settings import Settings


class StepOptions(Settings):
    rate: float = Field(1.0, gt=0, description="The server's learning rate.")
    momentum: float = Field(0.0, ge=0, lt=1, description="The server's momentum.")
    a: float = Field(0.5, ge=0, description="A change counts (1 + staleness) to the power -a.")


class Buffered(Continuous):
    """A method that steps along sums of changes, each discounted by its staleness."""

    options: StepOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._velocity: Arrays = {}

    def discount(self, update: Update) -> float:
        return decay("polynomial", self.version - update.version, self.options.a)

    def step(self, changes: momentum.ChangeSum, total: float) -> None:
        change = changes.over(total, self.model)
        self._velocity = momentum.accelerate(self._velocity, change, self.options.momentum)
        moves = {name: self.options.rate * speed for name, speed in self._velocity.items()}
        stepped = apply_change(self.model, change | moves)
        self.publish(keep_structure(stepped, apply_change(self.model, change)))

    def state(self) -> dict[str, Any]:
        return {"velocity": self._velocity}

    def restore(self, state: dict[str, Any]) -> None:
        self._velocity = state["velocity"]


class FedBuffOptions(StepOptions):
    buffer: int = Field(10, ge=1, description="Updates to a server step.")


class FedBuff(Buffered):
    """Takes a server step whenever the buffer is full."""

    Options = FedBuffOptions
    options: FedBuffOptions

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._buffer = momentum.ChangeSum()

    def receive(self, update: Update, round_: Round) -> bool:
        self._buffer.add(update.change, self.discount(update))
        if self._buffer.count >= self.options.buffer:
            self.step(self._buffer, self._buffer.count)
            self._buffer = momentum.ChangeSum()
        return True

    def state(self) -> dict[str, Any]:
        return super().state() | {"buffer": self._buffer.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._buffer.restore(state["buffer"])
