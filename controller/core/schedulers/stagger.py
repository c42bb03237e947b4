"""Start times that turn a round into a pipeline: early clients upload while late ones compute."""

import heapq
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from controller.core.schedulers.round_model import Prediction, RoundModel, Transfer

# How many of its lone durations a download starts ahead, so that its links never idle.
LEAD = 1.2
# A client that ends the round moves this share of the queue forward in one revision.
PROMOTION = 0.25
# How fast that falls off for clients that end earlier, per typical download time.
PROMOTION_DECAY = 3.0


def _turns_s(model: RoundModel, transfers: Sequence[Transfer]) -> dict[int, float]:
    """The time that each link spends per transfer when it is kept full."""
    loads = Counter(link for transfer in transfers for link in transfer.links)
    return {
        link: transfers[0].mbit / (count * model.pipes[link].share_mbps(count))
        for link, count in loads.items()
    }


def urgent_first(model: RoundModel, down: Sequence[Transfer], up: Sequence[Transfer]) -> list[int]:
    """Order the jobs: next is the one with most still to do after its download, for least delay.

    What is still to do is its compute, and the backlog on the busiest link of its upload. So each
    upload bottleneck gets work early and does not run dry. Relaxed jobs come last.
    """
    jobs = model.problem.jobs
    down_turn_s, up_turn_s = _turns_s(model, down), _turns_s(model, up)
    ahead_s = dict(down_turn_s)
    backlog = Counter(link for i in model.awaited for link in up[i].links)

    def rank(i: int) -> tuple[bool, float, int]:
        download_s = max([down[i].alone_s, *(ahead_s[link] for link in down[i].links)])
        queue_s = max([up[i].alone_s, *(backlog[link] * up_turn_s[link] for link in up[i].links)])
        return jobs[i].relaxed, download_s - jobs[i].compute_s - queue_s - up[i].alone_s, i

    # Ranks only rise as jobs are placed, so one is worked out again only when it is at the top.
    waiting = sorted(map(rank, range(len(jobs))))
    order: list[int] = []
    while waiting:
        i = heapq.heappop(waiting)[2]
        fresh = rank(i)
        if waiting and fresh > waiting[0]:
            heapq.heappush(waiting, fresh)
            continue
        order.append(i)
        for link in down[i].links:
            ahead_s[link] += down_turn_s[link]
        backlog.subtract(up[i].links)
    return order


def paced(model: RoundModel, down: Sequence[Transfer], order: Sequence[int]) -> list[float]:
    """Start each download about its lone duration before its links would be done with it.

    The pace is that of full links, so a download that runs late is joined by the next, and
    together they win a larger share from background TCP: the schedule catches up by itself.
    """
    turn_s = _turns_s(model, down)
    due_s = dict.fromkeys(turn_s, 0.0)
    start_s = [0.0] * len(down)
    for i in order:
        for link in down[i].links:
            due_s[link] += turn_s[link]
        done_s = max((due_s[link] for link in down[i].links), default=0.0)
        start_s[i] = max(done_s - LEAD * down[i].alone_s, 0.0)
    return start_s


def promoted(model: RoundModel, prediction: Prediction, order: Sequence[int]) -> list[int]:
    """The same order, with the jobs that ended `prediction` moved forward."""
    scale_s = statistics.median(transfer.alone_s for transfer in prediction.down) / PROMOTION_DECAY
    place = {i: position / len(order) for position, i in enumerate(order)}
    for i in model.awaited:
        place[i] -= PROMOTION * math.exp((prediction.end_s[i] - prediction.round_s) / scale_s)
    return sorted(order, key=place.__getitem__)
