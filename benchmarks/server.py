"""The codec's speed, and the server's own time and memory in a round.

The clients are stand-ins that answer at once, and the time that they take is left out.
"""

import itertools
import logging
import resource
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import repeat

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import CODECS, Compression, changes
from flcommon.codecs.header import CHANGE, HEADER, is_coded
from flcommon.records import from_record, to_record
from flserver.config import TrainingConfig
from flserver.grids.base import Site, TimedGrid, Timing
from flserver.results.store import RunStore
from flserver.training import App, Training

TENSORS, ROUNDS = 300, 4
#: Method, codec, clients and megabytes.
CASES = [
    ("smartflow", "none", 35, 14),
    ("hybridflow", "none", 35, 14),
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
        began, task = time.perf_counter(), self._open.pop(0)
        content = RecordDict({"metrics": MetricRecord({"num-examples": 100})})
        content["arrays"] = to_record(self._coded if is_coded(task) else self._plain)
        if is_coded(task):
            content[HEADER] = ConfigRecord({"key": "arrays"})
        self._ready.append(Message(content, reply_to=task))
        self.outside_s += time.perf_counter() - began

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
        began = time.perf_counter()
        store = RunStore(Path(folder), resume=False)
        outcome = Training(grid, App(model), method, config, store=store).run()
        seconds = (time.perf_counter() - began - grid.outside_s) / ROUNDS
    assert outcome.summary.updates_refused == 0
    models = (_peak_mb() - before_mb) / megabytes
    return f"| {method} | {codec} | {clients} | {megabytes} | {seconds:.2f} | {models:.0f} |"


def codec_row(name: str, megabytes: int) -> str:
    codec, base = Compression(name, careful=True), random_model(megabytes)
    model = {key: base[key] + move / 20 for key, move in random_model(megabytes, 1).items()}
    data = changes.pack(codec, base, model)
    encode_ms, decode_ms = (
        1000 * median(repeat(work, number=1, repeat=7))
        for work in (
            lambda: changes.pack(codec, base, model),
            lambda: changes.unpack(codec, data, base),
        )
    )
    return f"| {name} | {megabytes} | {data.nbytes / 1e6:.2f} | {encode_ms:.0f} | {decode_ms:.0f} |"


def main() -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        print("| Method | Codec | Clients | MB | Server's work a round (s) | Memory (models) |")
        print("|---|---|---|---|---|---|")
        for case in CASES:
            print(fresh.submit(server_round, *case).result(), flush=True)
    print("\n| Codec | MB | Coded MB | Encode (ms) | Decode (ms) |\n|---|---|---|---|---|")
    for name, megabytes in itertools.product(CODECS, (14, 140)):
        print(codec_row(name, megabytes), flush=True)


if __name__ == "__main__":
    main()
