import copy
import random
import time

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from pydantic import ValidationError
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from flclient.workloads import data
from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.models import MODELS
from flclient.workloads.models.mobilenet import mobilenet_v3_large
from flclient.workloads.models.small import cnn
from flclient.workloads.training import Learner
from flclient.workloads.workload import Workload
from flcommon import flower_internals, memory
from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve
from tests.support import image_sets, own_app


def workload(model=None, clients=4, seed=1, **client):
    iid = DataConfig(partitioner={"name": "iid"}, train_samples=1280)
    return Workload(iid, ModelConfig(**model or {}), ClientConfig(**client), clients, seed)


def train(load, partition=0, config=None, paced=False):
    flower_internals.claim_identity()
    content = RecordDict({"arrays": load.initial_arrays(), "config": ConfigRecord(config)})
    context = Context(0, 2, {"partition-id": partition}, RecordDict(), {})
    return load.client_app(paced)(Message(content, 2, "train"), context)


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.to_numpy_ndarrays()])


@pytest.mark.parametrize(("classes", "count"), [(10, 4_214_842), (1000, 5_483_032)])
def test_mobilenet_has_the_published_number_of_parameters(classes, count):
    assert sum(p.numel() for p in mobilenet_v3_large((3, 32, 32), classes).parameters()) == count


@pytest.mark.parametrize("name", ["mlp", "cnn", "cnn-bn"])
@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 17, 17), (1, 28, 28), (3, 32, 32), (3, 45, 70)])
def test_small_models_take_any_image_shape(name, shape):
    assert resolve(name, MODELS, "model")(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", ["mlp", "cnn", "cnn-bn"])
def test_small_models_learn_digits(name):
    load = workload({"name": name}, clients=1, epochs=3, learning_rate=0.03)
    assert load.evaluate(0, load.initial_arrays())["accuracy"] < 0.3
    assert load.evaluate(1, train(load).content["arrays"])["accuracy"] > 0.85


def test_mobilenet_trains_weights_and_statistics():
    load = workload({"name": "MobileNet-V3-Large"}, batch_size=4)
    before, after = load.initial_arrays(), train(load, config={"local-steps": 2}).content["arrays"]
    assert after["1.num_batches_tracked"].numpy() == 2
    assert np.isfinite(flat(after)).all() and after["0.weight"].data != before["0.weight"].data


@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_training_matches_torch_sgd_on_the_fedprox_loss(mu):
    digits, rows = data.load(DataConfig()), np.arange(40)
    config = ClientConfig(learning_rate=0.05, weight_decay=0.01, batch_size=40)
    torch.manual_seed(0)
    model = cnn((1, 8, 8), 10)
    start = copy.deepcopy(model)
    learner, rng = Learner(start, digits, config), np.random.default_rng(0)
    batches = [batch for _ in range(4) for batch in learner.one_pass(rows, rng)]
    trained, _ = learner.train(ArrayRecord(start.state_dict()), batches, mu)

    sample = digits.train.pixels[:1000]
    images = (
        torch.tensor((sample[rows] - sample.mean()) / sample.std()).float().reshape(40, 1, 8, 8)
    )
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(images), torch.tensor(digits.train.labels[rows]))
        for now, then in zip(model.parameters(), start.parameters(), strict=True):
            loss = loss + mu / 2 * (now - then.detach()).square().sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    np.testing.assert_allclose(flat(trained), flat(ArrayRecord(model.state_dict())), atol=1e-5)


def test_a_pass_shows_each_image_once_cropped_at_random():
    seen = []
    ramp = np.arange(64, dtype=np.uint8).reshape(8, 8, 1)
    images = data.Images(np.stack([ramp + 64 * i for i in range(3)]), np.arange(3))
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].numpy()))
    config = ClientConfig(batch_size=2, crop_padding=1)
    learner = Learner(model, data.ImageSet(images, images, 3, "label", None), config)
    rng = np.random.default_rng(0)
    batches = [batch for _ in range(40) for batch in learner.one_pass(np.arange(3), rng)]
    learner.train(ArrayRecord(model.state_dict()), batches)

    pixels = np.rint(np.array(seen)[:, 0] * images.pixels.std() + images.pixels.mean())
    assert all(sorted(one_pass) == [0, 1, 2] for one_pass in (pixels[:, 4, 4] // 64).reshape(40, 3))
    padded = np.pad(ramp[:, :, 0], 1, "reflect")
    crops = {padded[y : y + 8, x : x + 8].tobytes() for y in range(3) for x in range(3)}
    assert {(image % 64).astype(np.uint8).tobytes() for image in pixels} == crops


def with_dropout(classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.BatchNorm1d(64), nn.Linear(64, classes))


def test_a_reply_depends_on_seed_partition_and_task_alone():
    def result(load, partition=0, **config):
        return flat(train(load, partition, {"task": 3} | config).content["arrays"]).tobytes()

    model = {"name": f"{__name__}:with_dropout"}
    load = workload(model)
    first = result(load)
    others = {result(load, task=4), result(load, 1), result(workload(model, seed=2))}
    assert len(others - {first}) == 3
    assert result(load, **{"server-round": 9}) == result(workload(model)) == first


def test_a_task_leaves_the_global_generators_as_they_were():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    load = workload(**own_app.SETTINGS)
    before = states()
    assert train(load).has_content() and states() == before


def test_stated_time_follows_samples_epochs_and_steps():
    assert workload().compute_s(0, {}) == pytest.approx(320 * 0.005)
    load = workload(compute_s=8, epochs=2)
    assert load.compute_s(0, {}) == 16 and train(load).content["metrics"]["steps"] == 20
    config = {"local-steps": 25}
    assert (
        load.compute_s(0, config) == 20 and train(load, 0, config).content["metrics"]["steps"] == 25
    )


def test_a_seeded_share_of_clients_is_slower():
    def times(seed):
        load = workload(clients=9, seed=seed, compute_s=2, slow_share=0.33, slow_factor=3)
        return [load.compute_s(partition, {}) for partition in range(9)]

    assert sorted(times(1)) == [2] * 6 + [6] * 3
    assert times(1) == times(1) != times(2)


def test_a_paced_task_is_held_to_its_stated_time_and_says_when_it_overran(monkeypatch):
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    assert train(workload(compute_s=1000), paced=True).content["metrics"]["overran"] == 0
    assert train(workload(compute_s=1e-9), paced=True).content["metrics"]["overran"] == 1
    assert "overran" not in train(workload(compute_s=1000)).content["metrics"]
    assert 900 < sleeps[0] < 1000 and sleeps[1:] == [0]


def test_width_sets_the_real_size_and_wire_bytes_the_stated_one():
    real = 4 * (64 * 100 + 100 + 100 * 10 + 10) + 4 * 128  # Each array has a header.
    assert (workload({"width": 100}).model_bytes, workload().wire_scale) == (real, 1)
    assert workload({"width": 100, "wire_bytes": 50 * real}).wire_scale == 50


def test_an_own_app_runs_with_its_run_config_model_and_evaluation():
    load = workload(**own_app.SETTINGS, run_config={"step": 7})
    reply = train(load, partition=2)
    assert load.evaluate(1, reply.content["arrays"])["accuracy"] == pytest.approx(0.07)
    assert load.compute_s(2, {}, reply) == pytest.approx(300 * 0.005)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (own_app.SETTINGS | {"app": "no_such_module:app"}, r"cannot import client\.app"),
        (own_app.SETTINGS | {"app": "os:getcwd"}, "is not a ClientApp"),
        (own_app.SETTINGS | {"initial_arrays": "os:getcwd"}, "as an ArrayRecord"),
        (own_app.SETTINGS | {"evaluate": "os:sep"}, "is not a function"),
        ({"model": {"name": "os:getcwd"}}, r"torch\.nn\.Module"),
        ({"model": {"name": "torch.nn:Identity"}}, "must score 10 classes"),
        ({"model": {"name": f"{__name__}:with_dropout", "width": 5}}, "width"),
    ],
)
def test_wrong_import_paths_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        workload(**settings)


@pytest.mark.parametrize("name", ["app", "initial_arrays", "evaluate"])
def test_part_of_an_own_app_is_refused(name):
    with pytest.raises(ValidationError, match="app"):
        ClientConfig(**{name: own_app.SETTINGS[name]})


def test_clients_go_round_a_list_of_compute_times():
    load = workload(clients=5, compute_s=[1, 2, 8], epochs=2)
    assert [load.compute_s(partition, {}) for partition in range(5)] == [2, 4, 16, 2, 4]
    assert load.compute_s(2, {"local-steps": 2}) == 2  # A quarter of a pass.


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (-1, "compute_s: should be greater than or equal to 0, not -1"),
        ([1, -2], "compute_s.1: should be greater than or equal to 0, not -2"),
        ([1, float("inf")], "compute_s.1: should be a finite number, not inf"),
        ([1, True], "compute_s.1: should be a number, not true or false"),
        ([], "compute_s: the list is empty"),
    ],
)
def test_a_bad_compute_time_gets_one_message(given, message):
    with pytest.raises(InputError) as error:
        validate(ClientConfig, {"compute_s": given}, "client")
    assert str(error.value) == f"client: {message}"


@pytest.mark.parametrize("name", MODELS)
def test_a_width_past_the_memory_is_refused_before_it_allocates(name):
    # Hundreds of gigabytes or more: trying to allocate them would give another error.
    with pytest.raises(InputError, match=r"model\.width: 1000000000 gives a model of .* MB"):
        workload({"name": name, "width": 10**9})


def test_the_limit_on_a_model_follows_the_memory_and_the_clients(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 4_000_000)
    assert workload({"width": 1000}, clients=4).model_bytes > 300_000
    with pytest.raises(InputError, match="a run with 10 clients needs"):
        workload({"width": 1000}, clients=10)


def test_checking_the_size_leaves_the_first_model_as_it_is():
    stated, default = (workload({"name": "cnn"} | width) for width in ({"width": 64}, {}))
    assert np.array_equal(flat(stated.initial_arrays()), flat(default.initial_arrays()))


def test_the_device_is_chosen_without_starting_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for starts_cuda in ("is_available", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, starts_cuda, lambda: pytest.fail("CUDA was started"))
    chosen = [str(workload(device=name).device) for name in (None, "CUDA:1", "cpu")]
    assert chosen == ["cuda", "cuda:1", "cpu"]
    with pytest.raises(InputError, match=r"client\.device: there is no 'cuda:2'; PyTorch finds 2"):
        workload(device="cuda:2")
    with pytest.raises(InputError, match=r"client\.device: 'gpu' is not a device"):
        workload(device="gpu")


def test_a_gpu_is_seeded_before_its_first_use(monkeypatch):
    load, seeds = workload(device="cpu"), []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    for task in (1, 1, 2):
        train(load, config={"task": task})
    assert seeds[0] == seeds[1] != seeds[2]


def test_the_data_digest_changes_with_the_data_alone(tmp_path):
    def digest(name, train=image_sets.clean, test=image_sets.clean, seed=1, **settings):
        config = DataConfig(path=image_sets.write(tmp_path / name, train, test), **settings)
        return Workload(config, ModelConfig(), ClientConfig(), 2, seed).data_digest

    def one_pixel(x, y):
        x[3, 0, 0] += 1
        return image_sets.clean(x, y)

    def one_label(x, y):
        return image_sets.clean(x, [1, *y[1:]])

    def sites(split):
        return lambda x, y: image_sets.clean(x, y) | {"site": np.where(y < split, "Oslo", "Lima")}

    first = digest("first")
    assert digest("moved", seed=2) == first and bytes.fromhex(first)
    changed = [digest("a", one_pixel), digest("b", test=one_pixel), digest("c", one_label)]
    changed.append(digest("d", test=one_label))
    by_site = {"name": "natural_id", "args": {"partition_by": "site"}}
    changed += [digest(f"e{split}", sites(split), partitioner=by_site) for split in (1, 2)]
    assert len({first, *changed}) == 7
    assert workload(**own_app.SETTINGS).data_digest is None


def test_a_workload_leaves_the_other_cores_to_other_runs():
    threadpool_limits(2, "blas")
    Workload(DataConfig(), ModelConfig(), ClientConfig(), clients=2, seed=1)
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
