"""Stock FedAvg over sites that sleep in place of training. It imports nothing of HybridFLow."""

import json
import os
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


def _process_age_s() -> float:
    started_ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_ticks / os.sysconf("SC_CLK_TCK")


@client.train()
def train(task: Message, context: Context) -> Message:
    """Site n adds n to the model, and has n examples.

    Each task has a process of its own. What that did before this call counts as part of the stated
    compute time, since here all sites share the CPU.
    """
    number = int(context.node_config["number"])
    model = task.content.array_records["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([array + np.float32(number) for array in model])
    left_s = cast(float, task.content.config_records["config"]["compute-s"]) - _process_age_s()
    time.sleep(max(0.0, left_s))
    metrics = MetricRecord({"num-examples": number, "overran": int(left_s < 0)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=task)


def _rounds(grid: Grid, sites: int, sizes: list[int], count: int, compute_s: float) -> Any:
    """Time some rounds, and check that each was the weighted mean of all sites."""
    rng, ends = np.random.default_rng(sizes), []
    first = [rng.standard_normal(size, np.float32) for size in sizes]
    result = FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites).start(
        grid,
        ArrayRecord(first),
        count,
        train_config=ConfigRecord({"compute-s": compute_s}),
        evaluate_fn=lambda *_: ends.append(time.monotonic()),
    )
    numbers = np.arange(1, sites + 1)
    for start, end in zip(first, result.arrays.to_numpy_ndarrays(), strict=True):
        moved = count * np.average(numbers, weights=numbers)
        np.testing.assert_allclose(end, start + moved, atol=1e-3)
    return {
        "rounds_s": [end - start for start, end in pairwise(ends)],
        "overran": any(row["overran"] for row in result.train_metrics_clientapp.values()),
    }


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Time each form of the model, after an untimed round that installs the app at the sites."""
    plan = json.loads(Path(str(context.run_config["plan"])).read_bytes())
    _rounds(grid, plan["sites"], [1], 1, 0.0)
    Path(plan["began"]).touch()
    forms = {
        name: _rounds(grid, plan["sites"], sizes, plan["rounds"], plan["compute_s"])
        for name, sizes in plan["forms"].items()
    }
    Path(plan["result"]).write_text(json.dumps(forms))
    Path(plan["ended"]).touch()
