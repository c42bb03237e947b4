"""A run whose connections are reset all along: `python -m benchmarks.resets`.

Sites on loopback train through a proxy that limits each one's rate and resets each connection
after a random time, with a mean of 5 s. It passes if the run ends with the model of an undisturbed
one, trains nothing twice and sends under 1.3 times the bytes.
"""

import argparse
import asyncio
import logging
import random
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict

from flclient.stream import serve
from flserver import deploy
from flserver.grids.stream import StreamGrid

#: With two, the order in which their updates are added does not change the sum.
SITES = 2
MOST_BYTES = 1.3


@dataclass
class Proxy:
    """Counts the bytes that it reads, so those that a reset loses in it count too."""

    server_port: int
    bytes_per_s: float
    mean_life_s: float | None
    chance: random.Random
    carried: int = 0
    resets: int = 0

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.server_port)
        life_s = self.mean_life_s and self.chance.expovariate(1 / self.mean_life_s)
        ways = (reader, far_writer), (far_reader, writer)
        pumps = [asyncio.create_task(self._pump(*way)) for way in ways]
        ended, _ = await asyncio.wait(pumps, timeout=life_s, return_when=asyncio.FIRST_COMPLETED)
        self.resets += not ended
        for pump, end in zip(pumps, (writer, far_writer), strict=True):
            pump.cancel()
            with suppress(OSError):
                linger = struct.pack("ii", 1, 0)
                end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            end.transport.abort()

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(2**16):
                self.carried += len(data)
                await asyncio.sleep(len(data) / self.bytes_per_s)
                sink.write(data)
                await sink.drain()


def _train(site: int, task_s: float, tasks: list[int], task: Message, _: Context) -> Message:
    tasks.append(site)
    time.sleep(task_s)
    weights = task.content.array_records["arrays"]["w"].numpy()
    arrays = ArrayRecord({"w": Array(weights + np.cos(weights + site))})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 100})})
    return Message(content, reply_to=task)


async def _run(args: argparse.Namespace, life_s: float | None) -> tuple[bytes, int, int]:
    """The final model, the tasks trained and the bytes sent."""
    weights = np.random.default_rng(0).random(round(args.mb * 1e6 / 4), np.float32)
    grid, tasks, began_s = StreamGrid("127.0.0.1:0"), list[int](), time.monotonic()
    port = int(grid.address.rpartition(":")[2])
    proxy = Proxy(port, args.mbps * 1e6 / 8, life_s, random.Random(args.seed))

    def train() -> bytes:
        with grid:
            initial = ArrayRecord({"w": Array(weights)})
            result = deploy.start(
                None, grid, initial, args.rounds, method="smartflow", min_clients=SITES
            )
        return result.arrays["w"].data

    async with await asyncio.start_server(proxy.relay, "127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        for site in range(SITES):
            app = partial(_train, site, args.task_s, tasks)
            threading.Thread(target=serve, args=(app, address, f"s{site}", {}), daemon=True).start()
        model = await asyncio.to_thread(train)
        await asyncio.sleep(0.5)  # The sites hang up.
    took_s = time.monotonic() - began_s
    print(f"| {proxy.resets} | {len(tasks)} | {proxy.carried / 1e6:.1f} MB | {took_s:.0f} s |")
    return model, len(tasks), proxy.carried


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--task-s", type=float, default=10)
    parser.add_argument("--reset-s", type=float, default=5, help="a connection's mean life")
    parser.add_argument("--mb", type=float, default=14, help="the model's size")
    parser.add_argument("--mbps", type=float, default=20, help="each site's rate")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Resets | Tasks trained | Sent | Time |\n|---|---|---|---|")
    expected, _, needed = asyncio.run(_run(args, None))
    model, tasks, sent = asyncio.run(_run(args, args.reset_s))
    print(f"\nThe same model: {model == expected}. Bytes: {sent / needed:.3f} times.")
    return int(model != expected or tasks != SITES * args.rounds or sent >= MOST_BYTES * needed)


if __name__ == "__main__":
    sys.exit(main())
