"""Our scheduler: it balances the links, tries a few plans in the fluid model and keeps the best."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from controller.core.graph import Direction
from controller.core.schedulers.balance import cheapest_paths
from controller.core.schedulers.base import Assignment, Problem, Route
from controller.core.schedulers.forecast import Leg, Timeline, Trial
from controller.core.schedulers.stagger import paced, promoted, urgent_first
from controller.core.sharing import HANDOFF_S, startup_s

# The power of a link's finishing time that is its cost. The steep one all but minimises the
# latest finish; the gentle one trades a little of that for wide, short paths.
STEEP, GENTLE = 16, 4
# What it costs to fight background TCP on a link; a link that ends the round costs about 2.
WARINESS = (2.0, 10.0)
REVISIONS = 2
# A round with more jobs gets one routing, one staggering and a rough forecast, for speed.
MAX_JOBS_SEARCHED = 100
# Delays are open-loop, so they must win at least this share of the round in the model.
LEAST_GAIN = 0.005

Routing = tuple[list[Leg], list[Leg]]
# What a link's k-th transfer costs, from the link, k and the time it takes to finish all k.
Cost = Callable[[int, float, float], float]

_round_s = attrgetter("round_s")


class Tuned:
    """Minimises the time at which the last awaited client has uploaded."""

    def schedule(self, problem: Problem) -> dict[str, Assignment]:
        """Raw times are those of the chosen plan in the fluid model."""
        search = len(problem.jobs) <= MAX_JOBS_SEARCHED
        forecast = Timeline(problem, rough=not search)
        routings = [_balanced(forecast)]
        if search:
            contested = any(pipe.tcp_mbps for pipe in forecast.pipes)
            for wariness in WARINESS if contested else WARINESS[:1]:
                routing = _direct(forecast, routings[0], wariness)
                if routing not in routings:
                    routings.append(routing)
        at_once = [0.0] * len(problem.jobs)
        best = min((forecast.run(*routing, at_once) for routing in routings), key=_round_s)
        why = f"the round takes {best.round_s:.3g} s in the model if all start together"
        if problem.stagger:
            staggered = _staggered(forecast, routings[-2:], search)
            if staggered.round_s < (1 - LEAST_GAIN) * best.round_s:
                best, why = staggered, f"{why}, and {staggered.round_s:.3g} s staggered"
        haste = _haste(problem, best)
        return {
            job.client: Assignment(
                _route(best.down[i], best.down_s[i], why),
                _route(best.up[i], best.up_s[i], why),
                best.start_s[i] * haste,
            )
            for i, job in enumerate(problem.jobs)
        }


def _route(leg: Leg, time_s: float, why: str) -> Route:
    return Route(leg.path, time_s, f"balances the links, {leg.alone_mbps:.3g} Mbit/s wide; {why}")


def _haste(problem: Problem, trial: Trial) -> float:
    """Shrinks the delays where downloads have been quicker than the model, or links would idle.

    They never grow: starting too early costs only a part of the gain.
    """
    factors = (
        problem.factor(job.client, Direction.S2C, leg.path)
        for job, leg in zip(problem.jobs, trial.down, strict=True)
    )
    return min(statistics.median(factors), 1.0)


def _staggered(forecast: Timeline, routings: Sequence[Routing], search: bool) -> Trial:
    tried = [
        (forecast.run(down, up, paced(forecast, down, order)), order)
        for down, up in routings
        for order in [urgent_first(forecast, down, up)]
    ]
    trial, order = min(tried, key=lambda entry: entry[0].round_s)
    best = trial
    for _ in range(REVISIONS if search else 0):
        order = promoted(forecast, trial, order)
        trial = forecast.run(trial.down, trial.up, paced(forecast, trial.down, order))
        best = min(best, trial, key=_round_s)
    return best


def _balanced(forecast: Timeline) -> Routing:
    """The paths on which the busiest link finishes soonest."""

    def legs(direction: Direction) -> list[Leg]:
        quickest_s = forecast.mbit[direction] / max(forecast.alone_mbps, default=1.0)

        def cost(link: int, count: float, done_s: float) -> float:
            return (done_s / quickest_s) ** STEEP

        everyone = range(len(forecast.problem.jobs))
        return _spread(forecast, direction, [everyone], cost)

    return legs(Direction.S2C), legs(Direction.C2S)


def _direct(forecast: Timeline, balanced: Routing, wariness: float) -> Routing:
    """Paths that also shun thin links, long round trips and fights, with urgent jobs served first.

    A job is urgent if the round waits for it and its compute leaves it no time to queue.
    """
    jobs = forecast.problem.jobs
    spans_s = [_span_s(forecast, legs) for legs in balanced]
    roomy_s = max(jobs[i].compute_s for i in forecast.awaited) - spans_s[0]
    urgent = {i for i in forecast.awaited if jobs[i].compute_s >= roomy_s}
    groups = [sorted(urgent), [i for i in range(len(jobs)) if i not in urgent]]

    def legs(direction: Direction, span_s: float) -> list[Leg]:
        mbit = forecast.mbit[direction]
        alone_s = [mbit / rate_mbps for rate_mbps in forecast.alone_mbps]
        delay_s = [
            startup_s(mbit, rtt_s, rate_mbps) - HANDOFF_S
            for rtt_s, rate_mbps in zip(forecast.rtt_s, forecast.alone_mbps, strict=True)
        ]

        def cost(link: int, count: float, done_s: float) -> float:
            lateness = ((done_s + alone_s[link]) / span_s) ** GENTLE
            fight = forecast.pipes[link].fight(count * mbit / span_s)
            return lateness + delay_s[link] / span_s + wariness * fight

        return _spread(forecast, direction, groups, cost)

    return legs(Direction.S2C, spans_s[0]), legs(Direction.C2S, spans_s[1])


def _span_s(forecast: Timeline, legs: Sequence[Leg]) -> float:
    """About when the last of these transfers ends, if they start together."""
    loads = Counter(link for leg in legs for link in leg.links)
    done_s = [legs[0].mbit / forecast.pipes[link].share_mbps(n) for link, n in loads.items()]
    return max([*done_s, *(leg.alone_s for leg in legs)])


def _spread(
    forecast: Timeline, direction: Direction, groups: Sequence[Sequence[int]], cost: Cost
) -> list[Leg]:
    """Route each group of jobs at least cost, on top of tasks in flight and earlier groups."""
    jobs, network = forecast.problem.jobs, forecast.problem.network
    mbit = forecast.mbit[direction]
    # An upload is found from the server's end too, over the links turned round.
    step = 1 if direction is Direction.S2C else -1
    links = forecast.links if step == 1 else [(dst, src) for src, dst in forecast.links]
    load = [0.0] * len(links)
    for leg in forecast.busy[direction]:
        for link in leg.links:
            load[link] += leg.mbit / mbit

    def price(link: int, count: int) -> int:
        total = load[link] + count
        return 1 + int(1e6 * cost(link, total, mbit / forecast.pipes[link].share_mbps(total)))

    legs: dict[int, Leg] = {}
    for group in filter(None, groups):
        ranked = sorted(group, key=lambda i: -network.hops(jobs[i].switch))
        sinks = [jobs[i].switch for i in ranked]
        paths = cheapest_paths(links, network.server, sinks, price, forecast.alone_mbps)
        for i, path in zip(ranked, paths, strict=True):
            legs[i] = forecast.leg(path[::step], mbit)
            for link in legs[i].links:
                load[link] += 1
    return [legs[i] for i in range(len(jobs))]
