"""Peak memory with a large model: `python -m benchmarks.large_model [--gb 1.5]`.

Two rounds through `deploy.start` with the int4 codec and `hybridflow client` processes on
loopback, then the same training by Flower's own `FedAvg.start`. That runs on our stream too, since
Flower's own gRPC server takes far more memory (see `benchmarks.transport`). A peak is a process's
largest resident size, less that in a run with a tiny model, in units of the model's size.

`--echo` sends one array of that size to a site and back instead, and compares the bytes.
`--declared` trains a declared loop with steps of 1 s on the defaults, and times its exchanges.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
import timeit
import zlib
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from threadpoolctl import threadpool_limits

from flclient.mod import hybridflow_mod
from flclient.sync import synchronize
from flcommon.codecs import lowbit
from flcommon.records import to_record
from flcommon.sync import Fragment, Piece
from flserver import deploy
from flserver.aggregation.outer_step import OuterStep
from flserver.grids.stream import StreamGrid
from flserver.sync.exchange import Exchange, GlobalModel, Upload

ROUNDS, TENSORS, COLUMNS, TINY_GB = 2, 100, 256, 1e-4
DECLARED_ROUNDS, STEPS, STEP_S = 3, 40, 1.0
MODULE = "benchmarks.large_model"

app = ClientApp(mods=[hybridflow_mod])


def _step(weights: list[np.ndarray]) -> list[np.ndarray]:
    """Train in place, as a framework does."""
    for array in weights:
        array += 0.01 * np.random.default_rng().random(array.shape, np.float32)
    return weights


@app.train()
def train(task: Message, _: Context) -> Message:
    if task.content["config"].get("declared"):
        return _train_declared(task)
    arrays = task.content.array_records["arrays"]
    trained = zip(arrays, _step(arrays.to_numpy_ndarrays()), strict=True)
    record = ArrayRecord({name: Array(array) for name, array in trained})
    content = RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": 100})})
    return Message(content, reply_to=task)


def _train_declared(task: Message) -> Message:
    """Each step moves every weight, and then waits out its second."""
    weights = {name: array.numpy() for name, array in task.content.array_records["arrays"].items()}
    noise = np.random.default_rng().standard_normal(weights["w0"].shape, np.float32) / 1000
    step_s = STEP_S if noise.size > COLUMNS else 0
    with synchronize(weights) as sync:
        for _ in range(STEPS):
            end_s = time.monotonic() + step_s
            for array in weights.values():
                array += noise
            time.sleep(max(end_s - time.monotonic(), 0))
            weights = sync.step(weights)
    metrics = MetricRecord({"num-examples": 100})
    return Message(RecordDict({"arrays": to_record(weights), "metrics": metrics}), reply_to=task)


@app.query()
def echo(task: Message, _: Context) -> Message:
    return Message(task.content, reply_to=task)


def _model(gb: float) -> ArrayRecord:
    shape = max(1, round(gb * 1e9 / 4 / TENSORS / COLUMNS)), COLUMNS
    random = np.random.default_rng(0)
    return ArrayRecord(
        {f"w{i}": Array(random.random(shape, np.float32) - 0.5) for i in range(TENSORS)}
    )


def _our_server(address: str, gb: float, sites: int) -> None:
    initial = _model(gb)
    with StreamGrid(address) as grid:
        result = deploy.start(None, grid, initial, ROUNDS, min_clients=sites, codec="int4")
    assert result.arrays["w0"].numpy().mean() > initial["w0"].numpy().mean()


def _declared_server(address: str, gb: float, sites: int) -> None:
    ends_s: list[float] = []
    with StreamGrid(address) as grid:
        deploy.start(
            None,
            grid,
            _model(gb),
            DECLARED_ROUNDS,
            train_config=ConfigRecord({"declared": True}),
            min_clients=sites,
            on_round=lambda *_: ends_s.append(time.monotonic()),
        )
    if gb > TINY_GB:
        busy = ", ".join(f"{STEPS * STEP_S / seconds:.0%}" for seconds in np.diff(ends_s))
        print(f"From round 2 on, sites train {busy} of the time", file=sys.stderr)
        _time_server_step()


def _time_server_step(sites: int = 8, bits: Any = 2) -> None:
    """The CPU time of one exchange, on one core."""
    weights = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    fragment, data = Fragment((Piece("w", weights.shape),), bits), lowbit.encode(weights, bits)
    model = GlobalModel(OuterStep(1, 0.5, whitens=True, trust_region=True), {"w": weights})
    uploads = {str(n): Upload(fragment, data, 1 / sites, lambda _: None) for n in range(sites)}
    commit = partial(Exchange(fragment, 0, uploads=uploads).commit, model)
    with threadpool_limits(1):
        seconds = min(timeit.repeat(commit, timer=time.process_time, number=1, repeat=20))
    each_s = seconds * 1e9 / weights.size
    print(f"{sites} sites' exchange: {each_s:.0f} CPU-seconds a billion weights", file=sys.stderr)


def _flower_server(address: str, gb: float, sites: int) -> None:
    initial = _model(gb)
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites)
    with StreamGrid(address) as grid:
        result = strategy.start(grid, initial, ROUNDS)
    assert result.arrays["w0"].numpy().mean() > initial["w0"].numpy().mean()


def _echo_server(address: str, gb: float, sites: int) -> None:
    data = os.urandom(2**20 + 1) * round(gb * 1e9 / (2**20 + 1))
    content = RecordDict({"arrays": ArrayRecord({"x": Array("uint8", (len(data),), "raw", data)})})
    with StreamGrid(address) as grid:
        while not grid.sites():
            grid.wait(1)
        (reply,) = grid.send_and_receive([Message(content, next(iter(grid.sites())), "query")])
    assert reply.has_content(), reply.error
    assert zlib.crc32(reply.content.array_records["arrays"]["x"].data) == zlib.crc32(data)


ROLES = {f.__name__: f for f in (_our_server, _declared_server, _flower_server, _echo_server)}


def _peaks(server: str, gb: float, sites: int) -> np.ndarray:
    """Run to the end. The peak bytes of the server and of the largest site, and the seconds."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, began_s = f"127.0.0.1:{port}", time.monotonic()
    role = [MODULE, "--gb", gb, "--sites", sites, "--address", address, "--role"]
    with ExitStack() as stack:

        def start(*arguments: object) -> subprocess.Popen[bytes]:
            process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)])
            stack.callback(process.kill)
            return process

        processes = [start(*role, server)]
        for number in range(sites):
            processes.append(
                start("testbed", "client", f"{MODULE}:app", "--server", address, "--name", number)
            )
        peaks = [_peak_bytes(process) for process in processes]
    return np.array([peaks[0], max(peaks[1:]), time.monotonic() - began_s])


def _peak_bytes(process: subprocess.Popen[bytes]) -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args!r} ended with status {process.returncode}")
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=1.5, help="the model's size")
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--echo", action="store_true", help="only a transfer there and back")
    parser.add_argument("--declared", action="store_true", help="only a declared loop")
    parser.add_argument("--no-flower", action="store_true", help="leave out stock Flower")
    parser.add_argument("--role", choices=ROLES, help=argparse.SUPPRESS)
    parser.add_argument("--address", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    if args.role:
        ROLES[args.role](args.address, args.gb, args.sites)
        return
    runs, sites = {"HybridFLow, int4": "_our_server"}, args.sites
    if args.echo:
        runs, sites = {"There and back, unchanged": "_echo_server"}, 1
    elif args.declared:
        runs = {"HybridFLow, declared": "_declared_server"}
    elif not args.no_flower:
        runs["Flower's FedAvg on the stream"] = "_flower_server"
    print(
        f"| {args.gb:g} GB, {sites} sites | Site's peak | Server's peak | Time |\n|---|---|---|---|"
    )
    for label, server in runs.items():
        tiny, large = _peaks(server, TINY_GB, sites), _peaks(server, args.gb, sites)
        on_server, on_site = (large - tiny)[:2] / (args.gb * 1e9)
        print(f"| {label} | {on_site:.1f} | {on_server:.1f} | {large[2]:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
