"""The server's own work and memory in a round, and the speed of the codec and of a summed upload.

`python -m benchmarks.server [TABLE]...` prints all tables, or those named. Times are CPU times.
The clients are stand-ins that answer at once, and the time that they take is left out.
"""

import argparse
import itertools
import logging
import resource
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import CODECS, Compression, changes, outline, sums
from flcommon.codecs.header import CHANGE, HEADER, is_coded
from flcommon.records import from_record, to_record
from flserver import deploy
from flserver.config import TrainingConfig
from flserver.grids.base import Site, TimedGrid, Timing
from flserver.results.store import RunStore
from flserver.training import App, Training

TENSORS, ROUNDS = 300, 4
#: Method, codec, clients and megabytes.
CASES = [
    ("smartflow", "none", 35, 14),
    ("hybridflow", "none", 35, 14),
    ("fedavg", "none", 35, 14),
    ("diloco", "int4", 35, 14),
    ("tuned", "none", 35, 14),
    ("tuned", "int4", 35, 14),
    ("tuned", "int4", 350, 14),
    ("tuned", "int4", 35, 140),
]


def random_model(megabytes: int, seed: int = 0) -> Arrays:
    rng, columns = np.random.default_rng(seed), megabytes * 10**6 // 4 // TENSORS // 32
    return {f"w{n}": rng.standard_normal((32, columns), np.float32) for n in range(TENSORS)}


class Echo(TimedGrid):
    """Each wait delivers one reply, in bytes of its own as if it had come over a network."""

    virtual = True

    def __init__(self, clients: int, base: Arrays, update: Arrays) -> None:
        flower_internals.claim_identity()
        self.outside_s = 0.0
        self._sites = {node: Site(f"c{node}", "") for node in range(2, clients + 2)}
        self._plain = update
        self._coded = {CHANGE: changes.pack(Compression("int4"), base, update)}
        self._ids = map(str, itertools.count())
        self._open: list[Message] = []
        self._ready: list[Message] = []

    def now(self) -> float:
        return 0.0

    def sites(self) -> dict[int, Site]:
        return self._sites

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        new = list(messages)
        self._open += new
        return [flower_internals.stamp(message, next(self._ids)) for message in new]

    def wait(self, timeout_s: float) -> None:
        began, task = time.process_time(), self._open.pop(0)
        content = RecordDict({"metrics": MetricRecord({"num-examples": 100})})
        content["arrays"] = to_record(self._coded if is_coded(task) else self._plain)
        if is_coded(task):
            content[HEADER] = ConfigRecord({"key": "arrays"})
        self._ready.append(Message(content, reply_to=task))
        self.outside_s += time.process_time() - began

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ready, self._ready = self._ready, []
        return ready

    def timing(self, message_id: str) -> Timing:
        return Timing(1.0, 1.0, 1.0)

    def abandon(self, message_id: str) -> None:
        raise AssertionError("every task is answered")


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def server_round(method: str, codec: str, clients: int, megabytes: int) -> str:
    logging.disable(logging.INFO)
    model = to_record(random_model(megabytes))
    grid = Echo(clients, from_record(model), random_model(megabytes, 1))
    config, before_mb = TrainingConfig(rounds=ROUNDS, codec=codec), _peak_mb()
    with TemporaryDirectory() as folder:
        began = time.process_time()
        store = RunStore(Path(folder), resume=False)
        outcome = Training(grid, App(model), method, config, store=store).run()
        seconds = (time.process_time() - began - grid.outside_s) / ROUNDS
    assert outcome.summary.updates_refused == 0
    models = (_peak_mb() - before_mb) / megabytes
    return f"| {method} | {codec} | {clients} | {megabytes} | {seconds:.2f} | {models:.0f} |"


def long_run(rounds: int) -> str:
    """`deploy.start` with a tiny model, so that recording and monitoring a round is what counts."""
    logging.disable(logging.INFO)
    model = {"w": np.zeros(1000, np.float32)}
    grid = Echo(8, model, {"w": model["w"] + 1})

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        return MetricRecord({"auc": number / rounds})

    with TemporaryDirectory() as folder:
        began = time.process_time()
        deploy.start(
            None,
            grid,
            to_record(model),
            rounds,
            evaluate_fn=evaluate,
            evaluate_every=0,
            on_round=lambda *_: None,
            method="fedavg",
            out=folder,
            monitor="auc",
            patience=10,
        )
        seconds = time.process_time() - began - grid.outside_s
    return f"| {rounds} | {1000 * seconds / rounds:.1f} |"


def _ms(work: Callable[[], object]) -> str:
    return f"{1000 * median(repeat(work, timer=time.process_time, number=1, repeat=3)):.0f}"


def _before_and_after(megabytes: int) -> tuple[Arrays, Arrays]:
    base = random_model(megabytes)
    return base, {key: base[key] + move / 20 for key, move in random_model(megabytes, 1).items()}


def codec_row(name: str, megabytes: int) -> str:
    codec, (base, model) = Compression(name, careful=True), _before_and_after(megabytes)
    data = changes.pack(codec, base, model)
    encode_ms = _ms(lambda: changes.pack(codec, base, model))
    decode_ms = _ms(lambda: changes.unpack(codec, data, base))
    return f"| {name} | {megabytes} | {data.nbytes / 1e6:.2f} | {encode_ms} | {decode_ms} |"


def sum_row(sites: int, megabytes: int) -> str:
    codec, (base, model) = Compression("int4", careful=True), _before_and_after(megabytes)
    parts, key = outline.outline(codec, base, model, {}), bytes(sums.KEY_BYTES)
    layout = sums.Layout.common([parts] * sites, [1 / sites] * sites)
    words = layout.zeros(base)

    def at_a_site() -> None:
        outline.outline(codec, base, model, {})
        for part, lanes, own in layout.cut(words, base):
            values = outline.lossy_change(base[part.name], model[part.name], None)
            sums.encode(values, 1 / sites, part.scales, lanes, own)
        sums.checksum(words)
        sums.add_mask(words, key)

    def masks() -> None:
        for _ in range(sites):
            sums.add_mask(words, key)

    def at_the_server() -> None:
        sums.Layout.common([parts] * sites, [1 / sites] * sites)
        sums.checksum(words)
        for part, lanes, own in layout.cut(words, base):
            sums.decode(own, part.scales, lanes, base[part.name])

    times_ms = " | ".join(map(_ms, (at_a_site, masks, at_the_server)))
    return f"| {sites} | {megabytes} | {words.nbytes / 1e6:.2f} | {times_ms} |"


#: By name: the header, the function that makes a row, and its arguments for each.
TABLES: dict[str, tuple[str, Callable[..., str], Iterable[tuple[object, ...]]]] = {
    "rounds": (
        "Method | Codec | Clients | MB | Server's work a round (s) | Memory (models)",
        server_round,
        CASES,
    ),
    "deploy": ("Rounds | `deploy.start`'s work a round (ms)", long_run, [(20,), (2000,)]),
    "codec": (
        "Codec | MB | Coded MB | Encode (ms) | Decode (ms)",
        codec_row,
        itertools.product(CODECS, (14, 140)),
    ),
    "sums": (
        "Sites | MB | Summand MB | A site (ms) | Server's masks (ms) | Server's other work (ms)",
        sum_row,
        [(35, 14), (350, 14), (35, 140)],
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    names = parser.parse_args().tables or list(TABLES)
    if unknown := set(names) - TABLES.keys():
        parser.error(f"no table {unknown.pop()}; there are {', '.join(TABLES)}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for header, row, cases in map(TABLES.__getitem__, names):
            print(f"| {header} |\n|{'---|' * (header.count('|') + 1)}")
            for case in cases:
                print(fresh.submit(row, *case).result(), flush=True)
            print()


if __name__ == "__main__":
    main()
