"""What the server asks of the controller's trees, and what it makes of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import Any

from flserver.grids.base import Route
from flserver.results.rows import TaskRow
from sdn_protocol.messages import RelayPlan, RelayRequest

#: Exchanges with direct uploads after a sum that was wrong, or not worth its two steps.
REST_EXCHANGES = 10
#: A sum is not worth them if the sites send this share of their updates direct all the same.
MOST_DIRECT = 0.25
#: A site that takes this many times as long as the next slowest says nothing of the trees.
STALLED = 3


@dataclass
class Relayed:
    """One exchange's trees, and how they did. By default everything goes direct."""

    download: Route | None = None
    upload: Route | None = None
    members: Collection[str] = ()
    summed: Collection[str] = ()
    #: What a summand should take, in the model's own bytes.
    summand_bytes: int = 0
    #: Whether a transfer fell back, so that its time says nothing of the trees.
    went_direct: bool = False
    #: Whether the next exchanges should do without sums.
    rest: bool = False
    uploads_s: list[float] = field(default_factory=list)
    #: What each site in the sum sent beside its summand.
    direct_bytes: list[int] = field(default_factory=list)

    def measured_s(self, tasks: Sequence[TaskRow]) -> tuple[float, float]:
        """The times of the download and of the sum; 0 where there is none."""
        if self.went_direct:
            return 0.0, 0.0
        own = [task for task in tasks if self.download and task.client in self.members]
        usual = mode([task.s2c_bytes for task in own] or [0])  # Any other size went direct.
        downloads_s = [task.s2c_s or 0.0 for task in own if task.s2c_bytes == usual]
        return _last_s(downloads_s), _last_s(self.uploads_s)


def _last_s(times_s: Sequence[float]) -> float:
    """The longest time, unless it is so far behind the next that its site must have stalled."""
    second_s, last_s = sorted([0.0, 0.0, *times_s])[-2:]
    return second_s if 0 < STALLED * second_s < last_s else last_s


class Relaying:
    def __init__(self) -> None:
        self._rest = 0

    def request(
        self, downloads: Mapping[str, int], relays: Collection[str], summand_bytes: int
    ) -> RelayRequest | None:
        """For the clients that can start together, given the bytes that each is to download."""
        relays = sorted(downloads.keys() & relays)
        if len(downloads) < 2 or not relays:
            return None
        return RelayRequest(
            members=sorted(downloads),
            relays=relays,
            download_bytes=mode(downloads.values()) or None,
            summand_bytes=None if self._rest else summand_bytes or None,
        )

    def use(
        self, plan: RelayPlan | None, summable: Collection[str], summand_bytes: Callable[[int], int]
    ) -> Relayed:
        if plan is None:
            return Relayed()
        summed = plan.estimates.keys() & summable if plan.upload else ()
        return Relayed(
            Route(plan.download, plan.download_s) if plan.download else None,
            Route(plan.upload, plan.upload_s) if plan.upload else None,
            plan.estimates.keys(),
            summed,
            summand_bytes(len(summed)) if summed else 0,
        )

    def learn(self, relayed: Relayed, upload_bytes: int) -> None:
        """After an exchange in which a direct upload would have taken `upload_bytes`."""
        sizes = relayed.direct_bytes
        wasted = relayed.summed and sum(sizes) >= MOST_DIRECT * upload_bytes * len(sizes)
        self._rest = REST_EXCHANGES if relayed.rest or wasted else max(0, self._rest - 1)

    def state(self) -> dict[str, Any]:
        return {"rest": self._rest}

    def restore(self, state: dict[str, Any]) -> None:
        self._rest = state.get("rest", 0)
