"""One rank of the ring. It sleeps in place of training, and takes DiLoCo's outer step."""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from flcommon.arrays import Arrays
from flserver.aggregation.momentum import accelerate
from flserver.methods.diloco import DiLoCoOptions
from hybridflow_utils.files import write_atomic

OUTER = DiLoCoOptions()


def change(rank: int, task: int, size: int) -> np.ndarray:
    """What stands for a site's update."""
    return np.random.default_rng([rank, task]).standard_normal(size, np.float32)


def train(size: int, tasks_s: list[float]) -> tuple[np.ndarray, list[float]]:
    """Return the model after these tasks, and the seconds that each took with its exchange."""
    model, ends = np.zeros(size, np.float32), [time.monotonic()]
    velocity: Arrays = {}
    for task, seconds in enumerate(tasks_s):
        mean = change(dist.get_rank(), task, size) / dist.get_world_size()
        time.sleep(max(0.0, ends[-1] + seconds - time.monotonic()))
        dist.all_reduce(torch.from_numpy(mean))
        velocity = accelerate(velocity, {"weight": mean}, OUTER.momentum)
        model += OUTER.rate * (mean + OUTER.momentum * velocity["weight"])
        ends.append(time.monotonic())
    return model, [end - start for start, end in pairwise(ends)]


def expected(size: int, tasks: int, sites: int) -> np.ndarray:
    """The same model from PyTorch's Nesterov SGD, with no network."""
    model = torch.zeros(size)
    outer = torch.optim.SGD([model], OUTER.rate, OUTER.momentum, nesterov=True)
    for task in range(tasks):
        model.grad = -torch.from_numpy(np.mean([change(r, task, size) for r in range(sites)], 0))
        outer.step()
    return model.numpy()


def main() -> None:
    """Rank 0 writes the times, once every rank has found its model right."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "rank", "sites", "wire_bytes":
        parser.add_argument(name, type=int)
    for name in "began", "result":
        parser.add_argument(name, type=Path)
    parser.add_argument("tasks_s", type=float, nargs="+")
    args = parser.parse_args()
    size, store = args.wire_bytes // 4, args.result.with_name("rendezvous").as_uri()
    dist.init_process_group("gloo", store, rank=args.rank, world_size=args.sites)
    dist.all_reduce(torch.zeros(size))  # Untimed: it opens the connections and their windows.
    args.began.touch()
    model, times_s = train(size, args.tasks_s)
    dist.barrier()  # No rank's check may take the CPU from another's last exchange.
    np.testing.assert_allclose(model, expected(size, len(times_s), args.sites), atol=1e-4)
    dist.barrier()
    if args.rank == 0:
        write_atomic(args.result, json.dumps(times_s))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
