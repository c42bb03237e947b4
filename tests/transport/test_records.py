"""Conversions between Flower's records, NumPy and PyTorch."""

import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from ml_dtypes import bfloat16

from flcommon import memory, records
from flserver import deploy
from flserver.grids.stream import StreamGrid
from tests.support import streams

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    "values", [GRID, GRID.T, GRID[::2, 1], GRID[:0], np.int64(3), GRID > 4, GRID.astype(">f2")]
)
def test_flower_reads_our_arrays_and_we_read_flowers(values):
    for read in records.to_array(values).numpy(), records.from_array(Array(np.asarray(values))):
        np.testing.assert_array_equal(read, values, strict=True)


def test_a_record_takes_one_copy_and_its_views_take_none():
    model = {"w": np.ones(1_000_000, np.float32)}
    tracemalloc.start()
    record = records.to_record(model)
    again = records.to_record(records.from_record(record))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert again["w"].data is record["w"].data and peak < 1.05 * model["w"].nbytes


def test_a_reordered_view_is_not_taken_for_its_record():
    view = records.from_array(Array(GRID))
    np.testing.assert_array_equal(records.to_array(view[::-1]).numpy(), GRID[::-1])


def test_bfloat16_is_float32_for_arithmetic_and_returns_exactly():
    state = {"w": torch.randn(3, 4).bfloat16().T, "s": torch.tensor(1e30).bfloat16()}
    state["count"] = torch.tensor(7)
    record = records.from_torch(state)
    wide = records.from_record(record)
    np.testing.assert_array_equal(wide["w"], state["w"].float().numpy(), strict=True)
    narrow = records.to_bfloat16(records.to_record(wide), records.bfloat16_names(record))
    torch.testing.assert_close(records.to_torch(narrow), state, rtol=0, atol=0)


@pytest.mark.parametrize("codec", ["none", "int4"])
def test_a_bfloat16_model_trains(codec):
    wanted = torch.linspace(-1, 1, 64).bfloat16()

    def train(message, _):
        layer = torch.nn.Linear(64, 1, bias=False, dtype=torch.bfloat16)
        layer.load_state_dict(records.to_torch(message.content["arrays"]))
        (layer.weight - wanted).square().sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.25).step()
        arrays, metrics = records.from_torch(layer.state_dict()), MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    initial = records.from_torch({"weight": torch.zeros(1, 64, dtype=torch.bfloat16)})
    with StreamGrid("127.0.0.1:0") as grid:
        streams.serve(grid.address, "a", train)
        result = deploy.start(strategy, grid, initial, 8, method="smartflow", codec=codec)
    trained = records.to_torch(result.arrays)["weight"][0]
    assert trained.dtype == torch.bfloat16
    torch.testing.assert_close(trained.float(), wanted.float(), rtol=0, atol=0.02)


def test_flowers_own_array_of_ml_dtypes_is_read_and_other_raw_bytes_are_not():
    record = ArrayRecord({"w": Array(GRID.astype(bfloat16))})
    np.testing.assert_array_equal(records.from_record(record)["w"], GRID, strict=True)
    with pytest.raises(ValueError, match="not real numbers"):
        records.from_array(Array(np.zeros(3, "V2")))


def test_a_containers_limit_bounds_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_LIMITS", [tmp_path / "max"])
    (tmp_path / "max").write_text("max\n")
    assert memory.shortage(2_000_000) is None
    (tmp_path / "max").write_text("1000000\n")
    assert memory.shortage(2_000_000) == "needs 2 MB of memory, and 0 MB is free"
