"""Tasks of less than a pass, and momentum that is kept between tasks."""

import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from torch import nn

from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon import flower_internals
from tests.support import image_sets

KEEP = {"keep-momentum": True}
seen = []


def watched(classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, classes))
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(map(bytes, inputs[0].numpy())))
    return model


class Site:
    """One client with 80 images, which are ten steps a pass."""

    def __init__(self, folder, model="cnn-bn", **client):
        flower_internals.claim_identity()
        data = DataConfig(path=folder, partitioner={"name": "iid"})
        config = ClientConfig(batch_size=8, **client)
        load = Workload(data, ModelConfig(name=model), config, 1, seed=1)
        self.app, self.arrays = load.client_app(paced=False), load.initial_arrays()
        self.context = Context(0, 2, {"partition-id": 0}, RecordDict(), {})
        self.task = 0

    def train(self, *steps, config=None):
        """A task for each number of steps, each from the last one's model. Returns the weights."""
        for count in steps:
            self.task += 1
            record = ConfigRecord({"task": self.task, "local-steps": count} | (config or {}))
            task = Message(RecordDict({"arrays": self.arrays, "config": record}), 2, "train")
            self.arrays = self.app(task, self.context).content["arrays"]
            self.context = pickle.loads(pickle.dumps(self.context))  # As between workers.
        return np.concatenate([array.ravel() for array in self.arrays.to_numpy_ndarrays()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_sets.write(tmp_path_factory.mktemp("images"))


@pytest.mark.parametrize("momentum", [0.9, 0])
def test_with_momentum_kept_it_makes_no_difference_where_tasks_end(folder, momentum):
    one, other = (Site(folder, momentum=momentum) for _ in range(2))
    assert np.array_equal(one.train(9, 9, config=KEEP), other.train(1, 4, 7, 6, config=KEEP))


def test_momentum_is_kept_only_when_asked(folder):
    kept, fresh, dropped = (Site(folder) for _ in range(3))
    assert np.array_equal(kept.train(3, config=KEEP), fresh.train(3))
    dropped.train(3, config=KEEP)
    expected = fresh.train(3)
    assert np.array_equal(dropped.train(3), expected)
    assert not np.allclose(kept.train(3, config=KEEP), expected)


def test_a_task_that_starts_momentum_anew_hands_its_own_on(folder):
    restarted, reference = Site(folder), Site(folder)
    restarted.train(3, config=KEEP)
    reference.train(3)
    restarted.train(2, config={"keep-momentum": False})
    assert np.array_equal(restarted.train(4, config=KEEP), reference.train(6))


def test_short_tasks_show_each_image_once_a_pass(folder):
    site = Site(folder, f"{__name__}:watched", crop_padding=0)
    seen.clear()
    site.train(3, 3, 3, 3, 3, 5)
    first, second = seen[:80], seen[80:]
    assert len(set(first)) == len(set(second)) == len(second) == 80 and first != second


def test_a_client_that_lost_its_state_starts_a_pass_in_a_new_order(folder):
    site = Site(folder, f"{__name__}:watched", crop_padding=0)
    seen.clear()
    site.train(5, config=KEEP)
    site.context.state = RecordDict()
    site.train(5, 5, config=KEEP)
    assert len(set(seen[40:])) == 80 and seen[:40] != seen[40:80]


def test_a_task_that_diverged_does_not_spoil_the_next(folder):
    site = Site(folder, "mlp")
    good = site.arrays
    site.arrays = ArrayRecord({name: type(a)(a.numpy() * np.nan) for name, a in good.items()})
    assert np.isnan(site.train(2, config=KEEP)).any()
    site.arrays = good
    assert np.isfinite(site.train(2, config=KEEP)).all()


@pytest.mark.parametrize(
    "make", [torch.optim.SGD, partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam]
)
def test_the_how_tos_lines_keep_the_optimisers_state(make):
    page = (Path(__file__).parents[2] / "docs/how-to/own-flower-app.md").read_text()
    lines = re.search(r"## Exchange more often.*?```python(.*?)```", page, re.DOTALL)[1]
    data = torch.utils.data.TensorDataset(torch.ones(6, 2), torch.ones(6, 1))
    loader = torch.utils.data.DataLoader(data, batch_size=2, shuffle=True)

    def train(*configs):
        model, context = nn.Linear(2, 1), Context(0, 2, {}, RecordDict(), {})
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias).requires_grad_(False)
        for config in configs:
            context = pickle.loads(pickle.dumps(context))  # Each task has a process of its own.
            names = {"torch": torch, "ConfigRecord": ConfigRecord, "MetricRecord": MetricRecord}
            names |= {"model": model, "loader": loader, "config": config, "context": context}
            names |= {"optimiser": make(model.parameters(), lr=0.01), "criterion": nn.MSELoss()}
            exec(lines, names)
        return model.weight.tolist(), dict(names["metrics"])

    assert train({})[1] == {"num-examples": 6, "steps": 3}
    assert train({"local-steps": 2}, {"local-steps": 5} | KEEP)[0] == train({"local-steps": 7})[0]
