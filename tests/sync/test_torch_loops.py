"""A PyTorch loop does not notice the exchanges in it."""

import numpy as np
import pytest
import torch
from torch import nn

from flclient.sync import synchronize
from flcommon.records import from_record, from_torch, to_record, to_torch
from hybridflow_utils.errors import InputError
from tests.sync import apps
from tests.sync.apps import STEPS, Grid, assert_close, climbed, make_app, slope, trained

BATCHES, EXCHANGES = 12, 3


class Network(nn.Module):
    """With tied weights, a frozen array and buffers."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.last.bias.requires_grad = False

    def forward(self, rows):
        return self.last(self.norm(self.first(rows)).tanh())


def arrays_of(network):
    return from_record(from_torch(network.state_dict()))


def loop(site, network, optimiser):
    """Accumulates two batches for each step, on a schedule. It yields after each step."""
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.8)
    rows = torch.randn(4 * BATCHES, 6, generator=torch.Generator().manual_seed(site)) + site
    for number, batch in enumerate(rows.split(4), start=1):
        (network(batch) - batch.flip(1)).square().mean().backward()
        if number % 2 == 0:
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            yield


def prepared(model):
    network = Network()
    network.load_state_dict(to_torch(to_record(model)))
    return network, torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)


def local_sgd(model, exchanges):
    """A round by hand. Optimisers and buffers stay the sites' own until it ends."""
    sites = [prepared(model) for _ in range(3)]
    loops = [loop(site, *each) for site, each in enumerate(sites)]
    for _ in range(exchanges):
        for each in loops * (BATCHES // 2 // exchanges):
            next(each)
        for weights in zip(*(network.parameters() for network, _ in sites), strict=True):
            mean = sum((site + 1) / 6 * weight.data for site, weight in enumerate(weights))
            for weight in weights:
                weight.data.copy_(mean)
    models = [arrays_of(network) for network, _ in sites]
    return {name: np.average([each[name] for each in models], 0, [1, 2, 3]) for name in model}


@pytest.mark.parametrize(
    "form", [lambda n: n, lambda n: dict(n.named_parameters(remove_duplicate=False))]
)
def test_it_is_local_sgd_with_the_loops_own_state(form):
    def fit(site, model, _):
        network, optimiser = prepared(model)
        with synchronize(form(network), optimiser):
            list(loop(site, network, optimiser))
        return arrays_of(network)

    torch.manual_seed(0)
    first, grid = arrays_of(Network()), Grid(make_app(fit))
    model = trained(grid, model=first, options={"exchanges": EXCHANGES})
    assert_close(model, local_sgd(local_sgd(local_sgd(first, 1), EXCHANGES), EXCHANGES))
    assert grid.paused == {0, 1, 2}
    assert np.array_equal(model["first.weight"], model["last.weight"])
    assert np.array_equal(model["last.bias"], first["last.bias"])


def climb_step(site, tensors, optimiser):
    for name, tensor in tensors.items():
        tensor.grad = -torch.from_numpy(slope(site)[name]).to(tensor.dtype)
    optimiser.step()


def climbing(tensors_of):
    def fit(site, model, _):
        tensors = tensors_of(model)
        with synchronize(tensors, optimiser := torch.optim.SGD(tensors.values(), 1)):
            for _ in range(STEPS):
                climb_step(site, tensors, optimiser)
        return {name: tensor.detach().double().numpy() for name, tensor in tensors.items()}

    return make_app(fit)


def tensors_of(model, dtype=torch.float32):
    return {name: torch.tensor(a, dtype=dtype, requires_grad=True) for name, a in model.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.bfloat16, 0.08)])
def test_weights_of_other_types(dtype, tolerance):
    grid = Grid(climbing(lambda model: tensors_of(model, dtype)))
    assert_close(trained(grid), climbed(3 * STEPS), tolerance)
    assert grid.paused == {0, 1, 2}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_optimisers(nested, dtype):
    def fit(site, model, _):
        tensors = tensors_of(model, dtype)
        parts = [({name: t}, torch.optim.SGD([t], 1)) for name, t in tensors.items()]
        if nested:
            with synchronize(tensors, parts[0][1]), synchronize(tensors, parts[1][1]):
                for part in parts * STEPS:
                    climb_step(site, *part)
        for part in () if nested else parts:
            with synchronize(tensors, part[1]):
                for _ in range(STEPS):
                    climb_step(site, *part)
        return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}

    grid = Grid(make_app(fit))
    model = trained(grid, options={"exchanges": 4})
    assert_close(model, climbed(3 * STEPS), 1e-4 if dtype == torch.float32 else 0.08)
    assert grid.paused == {0, 1, 2}


def test_tied_weights_may_part_in_a_later_reply():
    def fit(site, model, number):
        tensors = tensors_of({"w": model["w"]})
        with synchronize(tensors | {"v": tensors["w"]}, sgd := torch.optim.SGD([tensors["w"]], 1)):
            for _ in range(STEPS):
                climb_step(site, tensors, sgd)
        w = tensors["w"].detach().numpy()
        return {"w": w, "v": w + (number == 3)}

    first, w = dict.fromkeys("wv", apps.zeros()["w"]), climbed(3 * STEPS)["w"]
    model = trained(Grid(make_app(fit)), model=first, options={"exchanges": 3})
    assert_close(model, {"w": w, "v": w + 1})


def test_noise_that_is_added_in_place_keeps_the_loop_from_pausing():
    def fit(site, model, _):
        network, optimiser = prepared(model)
        with synchronize(network, optimiser):
            list(loop(site, network, optimiser))
            network.first.bias.data += torch.randn(6)
        return arrays_of(network)

    trained(grid := Grid(make_app(fit)), model=arrays_of(Network()), options={"exchanges": 2})
    assert not grid.paused


def holding(tensors, model):
    for name, tensor in tensors.items():
        tensor.data.copy_(torch.tensor(model[name]))
    return tensors


def test_a_model_that_simulated_sites_share_is_an_error():
    shared = tensors_of(apps.zeros())
    grid = Grid(climbing(lambda model: holding(shared, model)))
    with pytest.raises(InputError, match="not one at module level"):
        trained(grid)
    grid.close()


def test_each_site_may_keep_its_own_model():
    owns = [tensors_of(apps.zeros()) for _ in range(3)]
    grid = Grid([climbing(lambda model, own=own: holding(own, model)) for own in owns])
    assert_close(trained(grid), climbed(3 * STEPS))
