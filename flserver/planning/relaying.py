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
    upload_s: float = 0.0
    #: What each site in the sum sent beside its summand.
    direct_bytes: list[int] = field(default_factory=list)

    def note_upload(self, row: TaskRow, sum_s: float) -> None:
        self.upload_s = max(self.upload_s, (row.c2s_s or 0) + sum_s)
        self.direct_bytes.append(row.c2s_bytes)

    def measured_s(self, tasks: Sequence[TaskRow]) -> tuple[float, float]:
        """The times of the download and of the sum; 0 where there is none."""
        if self.went_direct:
            return 0.0, 0.0
        downloads_s = (task.s2c_s or 0.0 for task in tasks if task.client in self.members)
        return max(downloads_s, default=0.0) if self.download else 0.0, self.upload_s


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
