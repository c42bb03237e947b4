"""What a method decides. The round loop does everything else."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from flcommon.arrays import Arrays
from flserver.config import StrategyConfig
from flserver.partition import Split, fastest_first
from flserver.update import Forecast, Update, UpdateSum
from hybridflow_utils.settings import Settings

if TYPE_CHECKING:
    from flserver.aggregation.outer_step import OuterStep
    from flserver.aggregation.stage1 import Stage1

#: Entries to add to a task's config, by client.
Assignments = Mapping[str, Mapping[str, int | float | str]]


@dataclass
class Round:
    """How far the current round has come."""

    number: int
    now_s: float = 0.0
    #: The clients that take part.
    clients: Sequence[str] = ()
    #: Synchronous clients that have yet to answer.
    waiting: set[str] = field(default_factory=set)
    #: Clients that were given a task in this round.
    served: set[str] = field(default_factory=set)
    #: Sound updates so far.
    received: int = 0
    #: For each client that is training, the rounds that have ended since it began.
    in_flight: Mapping[str, int] = field(default_factory=dict)
    #: The run's last round, unless it stops early.
    last: float = math.inf

    @property
    def is_closing(self) -> bool:
        """Whether this is in the last tenth of the run, in which the model should settle."""
        return self.last - self.number < max(1, self.last / 10) < math.inf


def completion_times(forecasts: Mapping[str, Forecast]) -> dict[str, float]:
    return {client: forecast.completion_s for client, forecast in forecasts.items()}


class Method(ABC):
    """A way to run rounds. A subclass must give `receive`; the defaults wait for everyone."""

    #: The controller's scheduler and the codec, unless the config names others.
    scheduler: ClassVar[str] = "greedy"
    codec: ClassVar[str] = "none"
    #: The Flower strategy unless the user gives one, and whether the user may.
    strategy: ClassVar[StrategyConfig] = StrategyConfig(name="FedAvg")
    takes_strategy: ClassVar[bool] = True
    #: The model of `training.options`.
    Options: ClassVar[type[Settings]] = Settings
    #: Whether `split` gets the controller's estimates, or each client's past times.
    uses_estimates: bool = True
    #: Whether the controller may delay downloads, so that they do not all start together.
    staggers: bool = False
    #: Whether sites may forward downloads to each other, and add up the updates of `summable`.
    relays: bool = False
    #: Whether sites are asked to declare their training loops. Then `auto` codes what those train.
    invites: bool = False
    #: With an outer step, declared arrays are exchanged inside the apps' calls: so many times in
    #: each, or with None as often as the links allow. Slow sites' calls may then span rounds.
    outer: "OuterStep | None" = None
    exchanges: int | None = None
    leaves_slow_sites: bool = False
    #: Whether the last tenth of the rounds takes plain means there.
    settles: bool = False
    #: Whether the other rounds' results are running averages, where no site evaluates them.
    averages: bool = False
    #: Whether a round goes on without a client to which the controller has no path.
    skips_unreachable: bool = True
    #: Whether `Stage1.as_flower` holds unless a codec is named. It must merge no late update.
    as_flower: ClassVar[bool] = False

    def __init__(self, model: Arrays, options: Any, stage1: "Stage1") -> None:
        self.model = model
        self.version = 0
        self.options = options
        self.stage1 = stage1
        self.round_in_progress = Round(0)

    @property
    def must_wait_for_all(self) -> bool:
        """Whether a late update could go round the strategy's noise or its filter."""
        return self.stage1.is_private or not self.stage1.takes_any_update

    def publish(self, model: Arrays) -> None:
        """Replace the global model. Never alter its arrays: tasks in flight refer to them."""
        self.model = model
        self.version += 1

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        """Choose the clients that the round waits for."""
        return Split(fastest_first(completion_times(forecasts)), [])

    def summable(self, forecasts: Mapping[str, Forecast]) -> Collection[str]:
        """The clients whose next updates may come to `receive_sum`, and not to `receive`."""
        return ()

    def receive_sum(self, summed: UpdateSum) -> None:
        raise NotImplementedError

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        """Choose the idle clients that start a task now.

        The default is the paper's re-dispatch rule: one task a round, so a client that ends an
        earlier round's task starts again at once, and one that ends this round's does not.
        """
        return {client: {} for client in idle if client not in round_.served}

    @abstractmethod
    def receive(self, update: Update, round_: Round) -> bool:
        """Take an update as it arrives. Return False to throw it away."""

    def next_decision_s(self) -> float:
        """When `assign` and `finished` must be asked again even if nothing arrives."""
        return math.inf

    def finished(self, round_: Round) -> bool:
        return not round_.waiting

    def merge(self) -> None:  # noqa: B027
        """End the round: `publish` what its updates make of the model."""

    def result(self) -> Arrays:
        """The model that is evaluated and delivered."""
        return self.model

    def state(self) -> dict[str, Any]:
        """What a resumed run needs: JSON values and arrays, none of which is altered later."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""


class Continuous(Method):
    """A method with no rounds of its own. For the records, n updates from n clients make one."""

    takes_strategy = False

    def split(self, forecasts: Mapping[str, Forecast]) -> Split:
        return Split([], fastest_first(completion_times(forecasts)))

    def assign(self, idle: Sequence[str], round_: Round) -> Assignments:
        return {client: {} for client in idle}

    def finished(self, round_: Round) -> bool:
        return round_.received >= len(round_.clients)
