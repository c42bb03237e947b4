"""Correction factors, which adjust raw estimates to measured times: Equations 6 to 9."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from controller.core.graph import Direction, Path
from hybridflow_utils.settings import Settings

PATHS_KEPT = 16
MAX_FACTOR = 1000.0
# One report moves a known factor toward a ratio at most this many times larger or smaller.
MAX_STEP = 10.0

Factor = Annotated[float, Field(gt=0, le=2 * MAX_FACTOR)]


def raw_time_s(megabits: float, score: float) -> float:
    """Equation 6, right: the time that a score stands for."""
    return megabits / score


def ratio(real_s: float, raw_s: float) -> float:
    """Equation 6, left: measured over raw time."""
    return real_s / raw_s


def updated_factor(factor: float, ratio: float, beta: float) -> float:
    """Equation 7: the moving average of the ratios."""
    return beta * ratio + (1 - beta) * factor


def adj_score(score: float, factor: float) -> float:
    """Equation 8: the score divided by the correction factor."""
    return score / factor


def estimate_s(raw_s: float, factor: float) -> float:
    """Equation 9: D / AdjScore, which by Equations 6 and 8 is the raw time times the factor."""
    return raw_s * factor


class SavedFactors(Settings):
    """One client's factors in one direction, as saved over a restart."""

    client: str
    direction: Direction
    overall: Factor
    paths: list[tuple[Path, Factor]]


class Corrections:
    """A factor for each client, direction and path, with aggregates to fall back on.

    A direction's `scatter` is the typical logarithm by which one client's ratio misses its factor,
    beyond the miss that all clients share.
    """

    def __init__(
        self,
        beta: float,
        saved: Iterable[SavedFactors] = (),
        scatter: Mapping[Direction, float] | None = None,
    ) -> None:
        self._beta, self.scatter = beta, dict(scatter or {})
        self._by_path: dict[tuple[str, Direction], dict[Path, float]] = {}
        self._by_client: dict[tuple[str, Direction], float] = {}
        self._by_direction: dict[Direction, float] = {}
        for entry in saved:
            self._by_client[entry.client, entry.direction] = entry.overall
            self._by_path[entry.client, entry.direction] = dict(entry.paths)
        self.aggregate()

    def factor(self, client: str, direction: Direction, path: Path) -> float:
        """The path's factor, else the client's over all its paths, else all clients', else 1."""
        key = client, direction
        return (
            self._by_path.get(key, {}).get(path)
            or self._by_client.get(key)
            or self._by_direction.get(direction, 1.0)
        )

    def pooled_factor(self, client: str, direction: Direction, path: Path) -> float:
        """`factor`, shrunk toward all clients' median: wholly, unless it stands out from chance.

        This is the non-negative garrote. It suits raw times that already tell the paths apart.
        """
        usual = self._by_direction[direction]
        gap = math.log(self.factor(client, direction, path) / usual)
        chance = self.scatter.get(direction, 0.0)
        return usual * math.exp(gap - chance**2 / gap) if abs(gap) > chance else usual

    def learn(self, ratios: Iterable[tuple[str, Direction, Path, float]]) -> None:
        """Take one report's ratios. The first ratio of a path or client seeds its factor."""
        misses = defaultdict(list)
        for client, direction, path, seen in ratios:
            key = client, direction
            if key in self._by_client:
                known = self.factor(client, direction, path)
                seen = min(max(seen, known / MAX_STEP), known * MAX_STEP)
                misses[direction].append(math.log(seen / known))
            seen = min(max(seen, 1 / MAX_FACTOR), MAX_FACTOR)
            self._by_client[key] = updated_factor(self._by_client.get(key, seen), seen, self._beta)
            paths = self._by_path.setdefault(key, {})
            paths[path] = updated_factor(paths.pop(path, seen), seen, self._beta)
            if len(paths) > PATHS_KEPT:
                del paths[next(iter(paths))]
        for direction, own in misses.items():
            shared = statistics.median(own)
            scatter = statistics.median(abs(miss - shared) for miss in own)
            before = self.scatter.get(direction, scatter)
            self.scatter[direction] = updated_factor(before, scatter, self._beta)
        self.aggregate()

    def forget(self, client: str, directions: Iterable[Direction] = Direction) -> None:
        """Drop a client's factors."""
        for direction in directions:
            self._by_client.pop((client, direction), None)
            self._by_path.pop((client, direction), None)

    def saved(self) -> list[SavedFactors]:
        """Everything learned, in the form that the constructor takes."""
        return [
            SavedFactors(
                client=key[0], direction=key[1], overall=overall, paths=list(paths.items())
            )
            for key, overall in self._by_client.items()
            for paths in [self._by_path[key]]
        ]

    def aggregate(self) -> None:
        """Work out again the factor of a client that has none of its own."""
        for direction in Direction:
            factors = [factor for key, factor in self._by_client.items() if key[1] is direction]
            self._by_direction[direction] = statistics.median(factors or [1.0])
