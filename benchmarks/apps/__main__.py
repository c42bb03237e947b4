"""Trains each app three ways, and prints how HybridFLow's defaults compare with stock Flower.

The training is real and the clock is simulated. Each site's link takes twice its compute time for
a whole model each way, so that the codec is at work; fast links are 40 times quicker. Under
HybridFLow an app declares its loop with `synchronize`, and keeps its own strategy or passes None.
"""

import argparse
import logging
import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median, stdev

from flwr.app import ArrayRecord
from scipy import stats

from benchmarks.apps import data
from benchmarks.apps.catalogue import SEEN, UNSEEN, App
from benchmarks.apps.federation import Federation
from flcommon.arrays import size_bytes
from flcommon.records import from_record, to_record
from flserver import deploy
from netsim.fixed_grid import FixedGrid, FixedSite

APPS = SEEN | UNSEEN
WAYS = ("stock", "own", "none")
COMPUTE_S, SLOW_FACTOR = 10.0, 5


@dataclass(frozen=True)
class Curve:
    """After each round: the score, the bytes so far and the seconds so far."""

    points: list[tuple[float, int, float]]

    @property
    def score(self) -> float:
        return self.points[-1][0]

    def reaching(self, score: float) -> tuple[int, int] | None:
        """The first round that reaches `score`, and the bytes until then."""
        rounds = enumerate(self.points, start=1)
        return next(((n, sent) for n, (now, sent, _) in rounds if now >= score - 1e-9), None)


def _site(app: App, federation: Federation, site: int, declares: bool) -> FixedSite:
    slowness = SLOW_FACTOR if site >= len(federation.shares) - app.slow else 1
    bytes_per_s = size_bytes(federation.initial) / app.transfer_s
    return FixedSite(federation.client_app(site, declares), COMPUTE_S * slowness, bytes_per_s)


def train(name: str, seed: int, way: str) -> Curve:
    app, federation = APPS[name], Federation(APPS[name], seed)
    sites = range(len(federation.shares))
    grid = FixedGrid([_site(app, federation, site, declares=way != "stock") for site in sites])
    curve = Curve([])

    def evaluate(number: int, record: ArrayRecord) -> None:
        if number:
            curve.points.append(
                (federation.score(from_record(record)), grid.bytes_sent, grid.now())
            )

    random.seed(seed)
    strategy, model = app.strategy(fraction_evaluate=0), to_record(federation.initial)
    if way == "stock":
        strategy.start(grid, model, app.rounds, evaluate_fn=evaluate)
    else:
        own = strategy if way == "own" else None
        deploy.start(own, grid, model, app.rounds, evaluate_fn=evaluate, evaluate_every=0)
    return curve


def _cells(ours: list[Curve], stock: list[Curve]) -> tuple[list[str], bool]:
    """A way's figures, and whether it is worse than stock at 95% confidence."""
    gaps = [100 * (one.score - other.score) for one, other in zip(ours, stock, strict=True)]
    error = stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else float("nan")
    worse = bool(fmean(gaps) + stats.t.ppf(0.95, len(gaps) - 1) * error < 0)
    reached = [one.reaching(other.score) for one, other in zip(ours, stock, strict=True)]
    rounds = median(hit[0] if hit else float("inf") for hit in reached)
    share = median(
        hit[1] / other.points[-1][1] if hit else float("inf")
        for hit, other in zip(reached, stock, strict=True)
    )
    time = fmean(a.points[-1][2] / b.points[-1][2] for a, b in zip(ours, stock, strict=True))
    needs = f"{rounds:g}; {share:.0%}" if rounds < float("inf") else "-"
    return [f"{fmean(gaps):+.1f} ({error:.1f}){' WORSE' * worse}", needs, f"{time:.0%}"], worse


def _start_worker(cifar_path: Path | None) -> None:
    data.cifar_path = cifar_path
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with CIFAR-10's parquet files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--apps", type=int, nargs="+", help="their places in the table, from 1")
    parser.add_argument("--jobs", type=int, help="runs at a time; all cores without it")
    args = parser.parse_args()
    names = [name for place, name in enumerate(APPS, 1) if not args.apps or place in args.apps]
    columns = ("points ahead (standard error)", "rounds; bytes to stock's score", "time")
    titles = [f"{way}: {column}" for way in ("Own strategy", "None") for column in columns]
    print("| App | Rounds | Stock |", " | ".join(titles), "|\n" + "|---" * 9 + "|")
    failures = 0
    with ProcessPoolExecutor(args.jobs, None, _start_worker, (args.data,)) as pool:
        runs = {key: pool.submit(train, *key) for key in product(names, args.seeds, WAYS)}
        for name in names:
            stock, *others = ([runs[name, s, way].result() for s in args.seeds] for way in WAYS)
            cells = [name + " †" * (name in UNSEEN), str(APPS[name].rounds)]
            cells.append(f"{fmean(curve.score for curve in stock):.1%}")
            for curves in others:
                figures, worse = _cells(curves, stock)
                cells, failures = cells + figures, failures + worse
            print("|", " | ".join(cells), "|", flush=True)
    raise SystemExit(f"{failures} are worse than stock Flower" if failures else 0)


if __name__ == "__main__":
    main()
