"""Our scheduler: it balances the links, tries a few plans in the fluid model and keeps the best."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from controller.core.graph import Direction
from controller.core.schedulers.balance import cheapest_paths
from controller.core.schedulers.base import Assignment, Problem, Route
from controller.core.schedulers.round_model import Prediction, RoundModel, Transfer
from controller.core.schedulers.stagger import paced, promoted, urgent_first
from controller.core.sharing import HOST_DELAY_S, startup_s

# The power of a link's finishing time that is its cost. The steep one all but minimises the
# latest finish; the gentle one trades a little of that for wide, short paths.
STEEP, GENTLE = 16, 4
# What it costs to contend with background TCP on a link; a link that ends the round costs about 2.
CONTENTION_COSTS = (2.0, 10.0)
REVISIONS = 2
# A round with more jobs gets one routing, one staggering and a rough model, for speed.
MAX_JOBS_SEARCHED = 100
# Delays are open-loop, so they must win at least this share of the round in the model.
LEAST_GAIN = 0.005

Routing = tuple[list[Transfer], list[Transfer]]
# What a link's k-th transfer costs, from the link, k and the time it takes to finish all k.
Cost = Callable[[int, float, float], float]

_round_s = attrgetter("round_s")


class Tuned:
    """Minimises the time at which the last awaited client has uploaded."""

    def schedule(self, problem: Problem) -> dict[str, Assignment]:
        """Raw times are those of the chosen plan in the fluid model."""
        search = len(problem.jobs) <= MAX_JOBS_SEARCHED
        model = RoundModel(problem, rough=not search)
        routings = [_balanced(model)]
        if search:
            contested = any(pipe.tcp_mbps for pipe in model.pipes)
            for contention_cost in CONTENTION_COSTS if contested else CONTENTION_COSTS[:1]:
                routing = _direct(model, routings[0], contention_cost)
                if routing not in routings:
                    routings.append(routing)
        at_once = [0.0] * len(problem.jobs)
        best = min((model.run(*routing, at_once) for routing in routings), key=_round_s)
        why = f"the round takes {best.round_s:.3g} s in the model if all start together"
        if problem.stagger:
            staggered = _staggered(model, routings[-2:], search)
            if staggered.round_s < (1 - LEAST_GAIN) * best.round_s:
                best, why = staggered, f"{why}, and {staggered.round_s:.3g} s staggered"
        delay_scale = _delay_scale(problem, best)
        return {
            job.client: Assignment(
                _route(best.down[i], best.down_s[i], why),
                _route(best.up[i], best.up_s[i], why),
                best.start_s[i] * delay_scale,
            )
            for i, job in enumerate(problem.jobs)
        }


def _route(transfer: Transfer, time_s: float, why: str) -> Route:
    return Route(
        transfer.path, time_s, f"balances the links, {transfer.alone_mbps:.3g} Mbit/s wide; {why}"
    )


def _delay_scale(problem: Problem, prediction: Prediction) -> float:
    """Shrinks the delays where downloads have been quicker than the model, or links would idle.

    They never grow: starting too early costs only a part of the gain.
    """
    factors = (
        problem.factor(job.client, Direction.S2C, transfer.path)
        for job, transfer in zip(problem.jobs, prediction.down, strict=True)
    )
    return min(statistics.median(factors), 1.0)


def _staggered(model: RoundModel, routings: Sequence[Routing], search: bool) -> Prediction:
    tried = [
        (model.run(down, up, paced(model, down, order)), order)
        for down, up in routings
        for order in [urgent_first(model, down, up)]
    ]
    prediction, order = min(tried, key=lambda entry: entry[0].round_s)
    best = prediction
    for _ in range(REVISIONS if search else 0):
        order = promoted(model, prediction, order)
        prediction = model.run(prediction.down, prediction.up, paced(model, prediction.down, order))
        best = min(best, prediction, key=_round_s)
    return best


def _balanced(model: RoundModel) -> Routing:
    """The paths on which the busiest link finishes soonest."""

    def transfers(direction: Direction) -> list[Transfer]:
        quickest_s = model.mbit[direction] / max(model.alone_mbps, default=1.0)

        def cost(link: int, count: float, done_s: float) -> float:
            return (done_s / quickest_s) ** STEEP

        everyone = range(len(model.problem.jobs))
        return _spread(model, direction, [everyone], cost)

    return transfers(Direction.S2C), transfers(Direction.C2S)


def _direct(model: RoundModel, balanced: Routing, contention_cost: float) -> Routing:
    """Paths that also avoid slow links, long round trips and background TCP. Urgent jobs go first.

    A job is urgent if the round waits for it and its compute leaves it no time to queue.
    """
    jobs = model.problem.jobs
    spans_s = [_span_s(model, transfers) for transfers in balanced]
    slack_s = max(jobs[i].compute_s for i in model.awaited) - spans_s[0]
    urgent = {i for i in model.awaited if jobs[i].compute_s >= slack_s}
    groups = [sorted(urgent), [i for i in range(len(jobs)) if i not in urgent]]

    def transfers(direction: Direction, span_s: float) -> list[Transfer]:
        mbit = model.mbit[direction]
        alone_s = [mbit / rate_mbps for rate_mbps in model.alone_mbps]
        delay_s = [
            startup_s(mbit, rtt_s, rate_mbps) - HOST_DELAY_S
            for rtt_s, rate_mbps in zip(model.rtt_s, model.alone_mbps, strict=True)
        ]

        def cost(link: int, count: float, done_s: float) -> float:
            lateness = ((done_s + alone_s[link]) / span_s) ** GENTLE
            contention = model.pipes[link].contention(count * mbit / span_s)
            return lateness + delay_s[link] / span_s + contention_cost * contention

        return _spread(model, direction, groups, cost)

    return transfers(Direction.S2C, spans_s[0]), transfers(Direction.C2S, spans_s[1])


def _span_s(model: RoundModel, transfers: Sequence[Transfer]) -> float:
    """About when the last of these transfers ends, if they start together."""
    loads = Counter(link for transfer in transfers for link in transfer.links)
    done_s = [transfers[0].mbit / model.pipes[link].share_mbps(n) for link, n in loads.items()]
    return max([*done_s, *(transfer.alone_s for transfer in transfers)])


def _spread(
    model: RoundModel, direction: Direction, groups: Sequence[Sequence[int]], cost: Cost
) -> list[Transfer]:
    """Route each group of jobs at least cost, on top of tasks in flight and earlier groups."""
    jobs, network = model.problem.jobs, model.problem.network
    mbit = model.mbit[direction]
    # An upload is found from the server's end too, over the links turned round.
    step = 1 if direction is Direction.S2C else -1
    links = model.links if step == 1 else [(dst, src) for src, dst in model.links]
    load = [0.0] * len(links)
    for transfer in model.busy[direction]:
        for link in transfer.links:
            load[link] += transfer.mbit / mbit

    def price(link: int, count: int) -> int:
        total = load[link] + count
        return 1 + int(1e6 * cost(link, total, mbit / model.pipes[link].share_mbps(total)))

    transfers: dict[int, Transfer] = {}
    for group in filter(None, groups):
        ranked = sorted(group, key=lambda i: -network.hops(jobs[i].switch))
        sinks = [jobs[i].switch for i in ranked]
        paths = cheapest_paths(links, network.server, sinks, price, model.alone_mbps)
        for i, path in zip(ranked, paths, strict=True):
            transfers[i] = model.transfer(path[::step], mbit)
            for link in transfers[i].links:
                load[link] += 1
    return [transfers[i] for i in range(len(jobs))]
