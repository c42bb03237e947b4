"""Momentum that is kept between tasks, as DiLoCo asks."""

import pickle

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict

from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon import flower_internals
from tests.support import image_sets

KEEP = {"keep-momentum": True}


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


def test_kept_momentum_moves_the_model_on_as_sgd_does(folder):
    kept, fresh = (Site(folder, "mlp", momentum=0.9) for _ in range(2))
    first = np.concatenate([array.ravel() for array in kept.arrays.to_numpy_ndarrays()])
    step = kept.train(1, config=KEEP) - first
    assert np.allclose(kept.train(1, config=KEEP) - fresh.train(1, 1), 0.9 * step, atol=1e-6)


def test_momentum_is_kept_only_when_asked(folder):
    kept, fresh, dropped = (Site(folder) for _ in range(3))
    assert np.array_equal(kept.train(3, config=KEEP), fresh.train(3))
    dropped.train(3, config=KEEP)
    expected = fresh.train(3)
    assert np.array_equal(dropped.train(3), expected)
    assert not np.allclose(kept.train(3, config=KEEP), expected)


def test_a_task_that_diverged_does_not_spoil_the_next(folder):
    site = Site(folder, "mlp")
    good = site.arrays
    site.arrays = ArrayRecord({name: type(a)(a.numpy() * np.nan) for name, a in good.items()})
    assert np.isnan(site.train(2, config=KEEP)).any()
    site.arrays = good
    assert np.isfinite(site.train(2, config=KEEP)).all()
