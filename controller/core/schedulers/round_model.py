"""The fluid model of one round, on which the `tuned` scheduler tries its plans."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from controller.core.graph import Direction, Path
from controller.core.schedulers.base import Problem
from controller.core.sharing import LOCAL_MBPS, Fluid, Pipe, short_weight, startup_s, wire_mbit
from sdn_protocol.messages import LinkState

# A task in flight is at an unknown point, so this much of each of its transfers is taken as left.
BUSY_SHARE = 0.5
# No switch tells the length of its queues, so each is taken to hold this much of its link's time.
QUEUE_S = 0.12
# The model merges events that are this share of a typical lone transfer apart.
FINE_RESOLUTION, ROUGH_RESOLUTION = 0.04, 0.3


@dataclass(frozen=True)
class Transfer:
    """A transfer on its path. `links` are indices into the model's `links` and `pipes`."""

    path: Path
    links: tuple[int, ...]
    mbit: float
    startup_s: float
    alone_mbps: float

    @property
    def alone_s(self) -> float:
        """The transfer's time with no other transfer under way."""
        return self.startup_s + self.mbit / self.alone_mbps


@dataclass(frozen=True)
class Prediction:
    """A plan and its times in the model. Each list has one entry per job."""

    down: Sequence[Transfer]
    up: Sequence[Transfer]
    start_s: Sequence[float]
    down_s: Sequence[float]
    up_s: Sequence[float]
    end_s: Sequence[float]
    round_s: float


def pipe_of(link: LinkState, mbit: float) -> Pipe:
    """A measured link as transfers of about `mbit` meet it."""
    # Three probes say too little for a TCP loss formula; this only steers away from lossy links.
    health = max(1 - math.sqrt(link.loss), 0.05)
    tcp_mbps = min(link.tcp_mbps, link.used_mbps)
    pipe = Pipe.loaded(link.capacity_mbps, link.used_mbps - tcp_mbps, tcp_mbps, link.flows)
    weight = short_weight(mbit, QUEUE_S * link.capacity_mbps)
    return Pipe(pipe.open_mbps * health, pipe.tcp_mbps * health, pipe.tcp_flows / weight)


class RoundModel:
    """Predicts a round: each job downloads from its start, computes, and uploads at once."""

    def __init__(self, problem: Problem, rough: bool) -> None:
        network = problem.network
        self._resolution = ROUGH_RESOLUTION if rough else FINE_RESOLUTION
        self.problem = problem
        self.links = list(network.links)
        self.mbit = {direction: wire_mbit(problem.nbytes[direction]) for direction in Direction}
        mean_mbit = statistics.fmean(self.mbit.values())
        self.pipes = [pipe_of(link, mean_mbit) for link in network.links.values()]
        awaited = [i for i, job in enumerate(problem.jobs) if not job.relaxed]
        self.awaited = awaited or list(range(len(problem.jobs)))
        self._index = {link: index for index, link in enumerate(self.links)}
        self.alone_mbps = [pipe.share_mbps(1) for pipe in self.pipes]
        self.rtt_s = [
            (link.latency_ms + network.reverse_of(link).latency_ms) / 1e3
            for link in network.links.values()
        ]
        self.busy = {
            direction: [
                self.transfer(getattr(paths, direction), BUSY_SHARE * mbit)
                for paths in problem.busy
            ]
            for direction, mbit in self.mbit.items()
        }

    def transfer(self, path: Path, mbit: float) -> Transfer:
        """A transfer of `mbit` along `path`."""
        links = tuple(self._index[link] for link in pairwise(path))
        rate_mbps = min((self.alone_mbps[link] for link in links), default=LOCAL_MBPS)
        rtt_s = sum(self.rtt_s[link] for link in links)
        return Transfer(path, links, mbit, startup_s(mbit, rtt_s, rate_mbps), rate_mbps)

    def run(
        self, down: Sequence[Transfer], up: Sequence[Transfer], start_s: Sequence[float]
    ) -> Prediction:
        """Play the round through. It ends with the last upload that it waits for."""
        jobs, count = self.problem.jobs, len(down)
        # Job i downloads under the key i and uploads under count + i.
        typical_s = statistics.median(transfer.alone_s for transfer in chain(down, up))
        fluid: Fluid[int] = Fluid(self.pipes, resolution_s=self._resolution * typical_s)
        for transfer in chain(*self.busy.values()):
            fluid.start(-1, transfer.links, transfer.mbit, 0.0)
        for i, transfer in enumerate(down):
            fluid.start(i, transfer.links, transfer.mbit, start_s[i] + transfer.startup_s)
        done_s = [0.0] * (2 * count)
        while ended := fluid.advance():
            for i in ended:
                if i >= 0:
                    done_s[i] = fluid.now
                if 0 <= i < count:
                    at_s = fluid.now + jobs[i].compute_s + up[i].startup_s
                    fluid.start(count + i, up[i].links, up[i].mbit, at_s)
        end_s = done_s[count:]
        return Prediction(
            down,
            up,
            start_s,
            down_s=[max(done_s[i] - start_s[i], down[i].alone_s) for i in range(count)],
            up_s=[
                max(end_s[i] - done_s[i] - jobs[i].compute_s, up[i].alone_s) for i in range(count)
            ],
            end_s=end_s,
            round_s=max(end_s[i] for i in self.awaited),
        )
