"""A fluid model of TCP transfers that share links max-min fairly.

The `tuned` scheduler predicts with it, and the simulator runs on it.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

ETHERNET_BYTES = 14
TCP_IP_BYTES = 52
INITIAL_WINDOW_MBIT = 10 * 1514 * 8e-6
# What a transfer gets between two hosts on one switch, whose links are not shaped.
LOCAL_MBPS = 1000.0
# The share of a link that TCP gets even beside UDP that would fill it.
LEAST_SHARE = 0.01
# What the two hosts add to every transfer.
HOST_DELAY_S = 0.002
# Background TCP that loses this share of a link keeps the link's queue full.
FULL_CONTENTION = 0.15
# A flow that shares n congested links with background TCP gets the weight n ** -WEIGHT_EXPONENT.
# Both figures are fitted to cubic on Mininet.
WEIGHT_EXPONENT = 1.25
# A transfer of under this many queues' length ends before its window has grown to a fair share,
# and weighs no less than this. Both figures are fitted to cubic on Mininet.
SETTLING_QUEUES, LEAST_WEIGHT = 8, 0.5
# Among more transfers than this, the others notice a start or an end up to this share of that
# transfer's time late. Without that, a round's cost would grow with the square of its clients.
MAX_EXACT_TRANSFERS, DELAY_SHARE = 64, 0.02


def wire_mbit(nbytes: float, mtu: int = 1500) -> float:
    """Megabits that cross a link for a payload of `nbytes`, headers included."""
    return nbytes * 8e-6 * (mtu + ETHERNET_BYTES) / (mtu - TCP_IP_BYTES)


#: What Linux adds to the round trip for a retransmission timeout.
LEAST_TIMEOUT_S = 0.2


def startup_s(mbit: float, rtt_s: float, rate_mbps: float, unused_s: float = math.inf) -> float:
    """Time that a transfer takes beyond `mbit / rate_mbps`: one crossing, and slow start.

    The window doubles each round trip until it fills the path or the data ends. Until then the
    sender idles for the part of each round trip that its window does not cover. A connection keeps
    its window between transfers, halved for each timeout that it is `unused_s` (RFC 2861).
    """
    if not unused_s:  # It crosses right behind the last one.
        return HOST_DELAY_S
    timeouts = unused_s / (LEAST_TIMEOUT_S + rtt_s)
    kept_mbit = rate_mbps * rtt_s * 0.5 ** int(timeouts) if math.isfinite(timeouts) else 0
    idle_s, window_mbit = 0.0, max(INITIAL_WINDOW_MBIT, kept_mbit)
    while mbit > window_mbit and window_mbit < rate_mbps * rtt_s:
        idle_s += rtt_s - window_mbit / rate_mbps
        mbit -= window_mbit
        window_mbit *= 2
    return HOST_DELAY_S + rtt_s / 2 + idle_s


def short_weight(mbit: float, queue_mbit: float) -> float:
    """A transfer's weight against background TCP, whose windows already fill the queue.

    A window grows by a step each round trip, and so with the square root of what has been sent.
    """
    return min(max(math.sqrt(mbit / (SETTLING_QUEUES * queue_mbit)), LEAST_WEIGHT), 1.0)


def long_path_weight(summed: float, worst: float) -> float:
    """A flow's weight, from the sum and the largest of its links' `Pipe.contention`.

    TCP's rate goes as 1 / (RTT * sqrt(loss)). Each such link adds a full queue, but fewer drops
    than the worst, so the power lies between 1 and 1.5.
    """
    return float((1 + summed - worst) ** -WEIGHT_EXPONENT)


def forwarding_s(piece_mbit: float, rtt_s: float, rate_mbps: float) -> float:
    """The time from a piece's arrival at one site to its arrival at the next."""
    return HOST_DELAY_S + rtt_s / 2 + piece_mbit / rate_mbps


class Pipe(NamedTuple):
    """A directed link as TCP meets it."""

    open_mbps: float  # capacity less the background that is not TCP
    tcp_mbps: float = 0.0  # the rate of background TCP with no transfer beside it
    tcp_flows: float = 1  # their weight together

    @classmethod
    def loaded(cls, capacity_mbps: float, fixed_mbps: float, tcp_mbps: float, flows: int) -> "Pipe":
        """The pipe of a link that carries this background."""
        open_mbps = max(capacity_mbps - fixed_mbps, LEAST_SHARE * capacity_mbps)
        return cls(open_mbps, tcp_mbps, max(flows, 1))

    def share_mbps(self, transfers: float, taken_mbps: float = 0.0) -> float:
        """The rate of each of `transfers`, once flows held up elsewhere have taken theirs.

        Background TCP keeps its rate or its fair share, whichever is less.
        """
        open_mbps, tcp_mbps, tcp_flows = self
        spare_mbps = open_mbps - taken_mbps
        beside, against = (spare_mbps - tcp_mbps) / transfers, spare_mbps / (transfers + tcp_flows)
        return beside if beside > against else against

    def contention(self, load_mbps: float) -> float:
        """From 0 to 1, how much rate background TCP loses to transfers at this total rate."""
        lost_mbps = load_mbps + self.tcp_mbps - self.open_mbps
        if lost_mbps <= 0:
            return 0.0
        return min(min(lost_mbps, self.tcp_mbps) / (FULL_CONTENTION * self.open_mbps), 1.0)


class Fluid(Generic[Key]):
    """Transfers on a virtual clock. A link is its index in `pipes`.

    Starts and ends that are due within `resolution_s` of an event are brought forward to it.
    """

    def __init__(self, pipes: Iterable[Pipe], now: float = 0.0, resolution_s: float = 1e-9) -> None:
        self.now = now
        self._resolution_s = resolution_s
        self._pipes = list(pipes)
        self._ids = itertools.count()
        self._due: list[tuple[float, int]] = []
        self._transfers: dict[int, tuple[Key, Sequence[int], float]] = {}
        self._left_mbit: dict[int, float] = {}
        self._weights: dict[int, float] = {}  # of the transfers whose weight is not 1
        self._crossing: dict[int, set[int]] = {}
        self._even_share: dict[int, tuple[float, int]] = {}
        self._rates: dict[int, float] = {}
        self._share_s = math.inf  # when the rates are next worked out

    def start(
        self, key: Key, links: Sequence[int], mbit: float, at_s: float, weight: float = 1.0
    ) -> None:
        """Have a transfer that counts as `weight` flows begin at `at_s`, not in the past."""
        flow = next(self._ids)
        if weight != 1:
            self._weights[flow] = weight
        self._transfers[flow] = key, links, mbit
        heapq.heappush(self._due, (at_s, flow))

    def reshape(self, link: int, pipe: Pipe) -> None:
        """Change a link's background from now on."""
        self._pipes[link] = pipe
        if link in self._crossing:
            self._even_share[link] = pipe.share_mbps(len(self._crossing[link])), link
            self._share_s = self.now

    def left_mbit(self) -> dict[Key, float]:
        """What each transfer under way has yet to send."""
        return {self._transfers[flow][0]: left for flow, left in self._left_mbit.items()}

    def advance(self, until_s: float = math.inf) -> list[Key]:
        """Run to `until_s` or until transfers end, whichever is first, and return those."""
        while True:
            while self._due and self._due[0][0] <= self.now + self._resolution_s:
                self._join(heapq.heappop(self._due)[1])
            if self._share_s <= self.now:
                self._rates, self._share_s = self._share(), math.inf
            rates, left = self._rates, self._left_mbit
            stop_s = min(until_s, self._share_s, self._due[0][0] if self._due else math.inf)
            step_s = min([left[flow] / rates[flow] for flow in left], default=math.inf)
            if left and self.now + step_s <= stop_s:
                soon_s = step_s + self._resolution_s
                ended = [flow for flow in left if left[flow] / rates[flow] <= soon_s]
                self._drain(rates, step_s)
                self.now += step_s
                return [self._leave(flow) for flow in ended]
            if self.now < stop_s < math.inf:
                self._drain(rates, stop_s - self.now)
                self.now = stop_s
            if stop_s == until_s:
                return []

    def _drain(self, rates: dict[int, float], step_s: float) -> None:
        self._left_mbit = {
            flow: left - rates[flow] * step_s for flow, left in self._left_mbit.items()
        }

    def _join(self, flow: int) -> None:
        _, links, mbit = self._transfers[flow]
        self._left_mbit[flow] = mbit
        for link in links:
            flows = self._crossing.setdefault(link, set())
            flows.add(flow)
            self._even_share[link] = self._pipes[link].share_mbps(len(flows)), link
        even = min(map(self._even_share.__getitem__, links), default=(LOCAL_MBPS,))
        self._rates[flow] = even[0]
        self._share_soon(mbit / even[0])

    def _share_soon(self, transfer_s: float) -> None:
        delay_s = DELAY_SHARE * transfer_s if len(self._left_mbit) > MAX_EXACT_TRANSFERS else 0.0
        self._share_s = min(self._share_s, self.now + delay_s)

    def _leave(self, flow: int) -> Key:
        key, links, mbit = self._transfers.pop(flow)
        del self._left_mbit[flow]
        self._weights.pop(flow, None)
        self._share_soon(mbit / self._rates.pop(flow))
        for link in links:
            flows = self._crossing[link]
            flows.remove(flow)
            if flows:
                self._even_share[link] = self._pipes[link].share_mbps(len(flows)), link
            else:
                del self._crossing[link], self._even_share[link]
        return key

    def _share(self) -> dict[int, float]:
        """Share by weight. Repeat with lower weights for flows on several congested links."""
        tightest, weights = sorted(self._even_share.values()), self._weights
        if (heaviest := max(weights.values(), default=1.0)) > 1:
            tightest = [(share / heaviest, link) for share, link in tightest]
        rates = self._fill(tightest.copy(), weights)
        reduced = {flow: weights.get(flow, 1.0) * h for flow, h in self._weight_factors(rates)}
        return self._fill(tightest, weights | reduced) if reduced else rates

    def _weight_factors(self, rates: dict[int, float]) -> Iterator[tuple[int, float]]:
        """Factors on the weights of flows that contend with background TCP on several links."""
        total: dict[int, float] = {}
        worst: dict[int, float] = {}
        pipes, rate_of = self._pipes, rates.__getitem__
        for link, flows in self._crossing.items():
            pipe = pipes[link]
            if pipe.tcp_mbps and (contention := pipe.contention(sum(map(rate_of, flows)))):
                for flow in flows:
                    total[flow] = total.get(flow, 0.0) + contention
                    if contention > worst.get(flow, 0.0):
                        worst[flow] = contention
        for flow, summed in total.items():
            if summed > worst[flow]:
                yield flow, long_path_weight(summed, worst[flow])

    def _fill(self, heap: list[tuple[float, int]], weights: dict[int, float]) -> dict[int, float]:
        """Progressive filling: the tightest link fixes the rates of its flows, then the next.

        A link waits in the heap under a lower bound of its share, which only rises as flows are
        fixed elsewhere, and is worked out again when it comes to the top.
        """
        rates = dict.fromkeys(self._left_mbit, LOCAL_MBPS)
        unfixed = set(rates)
        while heap and unfixed:
            share, link = heapq.heappop(heap)
            flows = self._crossing[link]
            if unfixed.isdisjoint(flows):
                continue
            rising = flows & unfixed
            if weights or len(rising) < len(flows):
                taken = sum(map(rates.__getitem__, flows - rising))
                share = self._pipes[link].share_mbps(_weight(rising, weights), taken)
                if heap and share > heap[0][0]:
                    heapq.heappush(heap, (share, link))
                    continue
            for flow in rising:
                rates[flow] = share * weights.get(flow, 1.0)
            unfixed -= rising
        return rates


def _weight(flows: set[int], weights: dict[int, float]) -> float:
    return sum(map(weights.get, flows, itertools.repeat(1.0))) if weights else len(flows)
