"""The hybrid partitioner: Equations 13 to 15 and Algorithm 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from hybridflow_utils.errors import InputError

_SHORTEST_S = 1e-9  # Equation 14 divides by the slowest synchronous time.


@dataclass(frozen=True)
class Split:
    """The clients that a round waits for and those it does not, each fastest first."""

    sync: list[str]
    asynchronous: list[str]


def fastest_first(times: Mapping[str, float]) -> list[str]:
    return sorted(times, key=lambda client: (times[client], client))


def sync_latency(boundary_s: float, min_s: float, max_s: float) -> float:
    """Equation 13. With no spread there is nothing to gain, and the term is 0."""
    return (boundary_s - min_s) / (max_s - min_s) if max_s > min_s else 0.0


def async_penalties(times_s: list[float], importance: list[float]) -> list[float]:
    """The numerator of Equation 14 for sorted times: entry k - 1 has k clients synchronous."""
    terms = [weight * time**2 for time, weight in zip(times_s, importance, strict=True)]
    tails = list(accumulate(reversed(terms[1:]), initial=0.0))[::-1]
    return [tail / time**2 for tail, time in zip(tails, times_s, strict=True)]


def cost(sync_term: float, async_term: float, lam: float) -> float:
    """Equation 15."""
    return (1 - lam) * sync_term + lam * async_term


def partition(
    times: Mapping[str, float], importance: Mapping[str, float], lam: float = 0.5, k_min: int = 1
) -> Split:
    """Algorithm 1: the prefix of at least `k_min` fastest clients that costs least.

    `times` are expected completion times in seconds. A client missing from `importance` counts 1.
    """
    if not 0 <= lam <= 1:
        raise InputError(f"lam must be between 0 and 1, not {lam}")
    if k_min < 1:
        raise InputError(f"k_min must be at least 1, not {k_min}")
    for what, values in (("time", times), ("importance", importance)):
        for client, value in values.items():
            if not 0 <= value < math.inf:
                raise InputError(f"the {what} of client '{client}' is {value}")
    order = fastest_first(times)
    if len(order) <= k_min:
        return Split(order, [])
    times_s = [max(times[client], _SHORTEST_S) for client in order]
    penalties = async_penalties(times_s, [importance.get(client, 1.0) for client in order])
    min_s, max_s, max_penalty = times_s[k_min - 1], times_s[-1], penalties[k_min - 1] or 1.0
    best = min(
        range(k_min, len(order) + 1),
        key=lambda k: cost(
            sync_latency(times_s[k - 1], min_s, max_s), penalties[k - 1] / max_penalty, lam
        ),
    )
    return Split(order[:best], order[best:])
