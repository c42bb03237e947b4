"""Training over the controller's trees, in the simulator."""

import contextlib
import csv

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, FedMedian

from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.workload import Workload
from flcommon.codecs import outline, sums
from flcommon.records import from_record, to_record
from flserver.config import TrainingConfig
from flserver.grids.base import Site
from flserver.training import App
from mininet_topos.events import ClientChange
from mininet_topos.topology import build
from netsim.grid import VirtualGrid
from netsim.network import PATH_S, SimNetwork
from testbed.config import load
from tests.support.scripted import train

SITES = 10
EXAMPLES = 10 * np.arange(1, SITES + 1)
app = ClientApp()


def normal(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def first_model():
    tied, square = normal(16, 20, seed=1), normal(16, 16, seed=2)
    return {
        "w": normal(400, 256, seed=0),
        "bias": normal(9, seed=3),
        "scalar": np.array(1.5, np.float32),
        "pruned": np.triu(normal(18, 18, seed=4)),
        "tied": tied,
        "tied.T": tied.T.copy(),
        "covariance": square @ square.T,
        "scale": np.full(300, 1e-3, np.float32),
        "mask": np.float32([0, -np.inf]),
        "bn.running_var": np.float32([1e-3, 1e3]),
        "bn.num_batches_tracked": np.array(0),
    }


def initial_arrays():
    return to_record(first_model())


def fit(site, model):
    """Each site's `w` takes a step of its own, whatever the model."""
    trained = {name: np.asarray(array * (0.9 - site / 100)) for name, array in model.items()}
    trained["w"] = model["w"] + normal(400, 256, seed=10 + site) / 100
    trained["bias"][0] = model["bias"][0]
    return trained | {"bn.num_batches_tracked": model["bn.num_batches_tracked"] + 3}


@app.train()
def train_site(message, context):
    site = context.node_config["partition-id"]
    model = fit(site, from_record(message.content["arrays"]))
    metrics = MetricRecord({"num-examples": int(EXAMPLES[site])})
    return Message(RecordDict({"arrays": to_record(model), "metrics": metrics}), reply_to=message)


class Grid(VirtualGrid):
    """Keeps the sums that it delivered, and lets a test step in before and after each."""

    before = staticmethod(lambda grid: None)
    after = staticmethod(lambda total: None)

    def __init__(self, *args):
        super().__init__(*args)
        self.sums, self.relayed_downloads = [], 0

    def push_relayed(self, *args):
        self.relayed_downloads += 1
        return super().push_relayed(*args)

    def add_up(self, *args):
        self.before(self)
        self.sums.append((self.now(), result := super().add_up(*args)))
        self.after(result.total)
        return result


def run(rounds=3, strategy=FedAvg, churn=(), relay=True, listens=True, out=None, **training):
    config = load("e1-medium", [f"network.clients={SITES}"])
    layout = build(config.network, 1)
    network = SimNetwork(layout, config.network, config.controller, 1)
    own = {name: f"{__name__}:{name}" for name in ("app", "initial_arrays")}
    client = ClientConfig(**own, workers=1, compute_s=1)
    workload = Workload(DataConfig(), ModelConfig(wire_bytes=10**8), client, SITES, seed=1)
    sites = [Site(host.name, host.ip, listens) for host in layout.clients]
    settings = TrainingConfig(rounds=rounds, options={"relay": relay}, **training)
    with contextlib.closing(Grid(network, sites, workload, churn)) as grid:
        result = train(
            grid,
            App(initial_arrays(), strategy and strategy()),
            "tuned",
            settings,
            out,
            controller=network,
            server_address=layout.server.ip,
        )
    return from_record(result.arrays), grid


def assert_took_steps(model, *rounds):
    """`w` has moved by the weighted mean step of each round's sites, and of no others."""
    steps = np.array([normal(400, 256, seed=10 + site) / 100 for site in range(SITES)])
    moved = sum(np.average(steps[each], axis=0, weights=EXAMPLES[each]) for each in rounds)
    error = model["w"] - first_model()["w"] - moved
    assert np.std(error) < 6e-4  # One round's rounding. A step moves it by 36e-4.
    # How much of each site's step is in the error, in rounds.
    parts = steps.reshape(SITES, -1) @ error.ravel() / (1e-4 * error.size)
    assert np.abs(parts * EXAMPLES.sum() / EXAMPLES).max() < 0.1


ALL = list(range(SITES))


def test_relay_gives_the_weighted_mean_in_shorter_rounds():
    (model, grid), (direct, star) = (run(5, relay=relay, codec="int4") for relay in (True, False))
    assert (len(grid.sums), grid.relayed_downloads, grid.fallbacks) == (5, 5, 0)
    assert (len(star.sums), star.relayed_downloads) == (0, 0)
    assert grid.now() < star.now() / 1.5
    assert_took_steps(model, *[ALL] * 5)
    for name in ("bias", "scalar", "bn.running_var", "bn.num_batches_tracked"):
        assert model[name] == pytest.approx(direct[name], rel=1e-6)


@pytest.mark.parametrize(("strategy", "codec"), [(FedAvg, "int4"), (None, None)])
def test_a_sum_keeps_what_all_sites_keep(strategy, codec):
    (model, grid), first = run(strategy=strategy, codec=codec), first_model()
    assert len(grid.sums) == 3
    assert np.array_equal(model["pruned"] == 0, first["pruned"] == 0)
    assert np.array_equal(model["tied"], model["tied.T"].T)
    assert np.array_equal(model["covariance"], model["covariance"].T)
    assert np.array_equal(model["mask"], first["mask"])
    assert model["bias"][0] == first["bias"][0]
    assert (model["scale"] > 0).all()
    assert model["bn.num_batches_tracked"] == 9


def test_the_clock_counts_the_time_to_plan(tmp_path):
    run(1, relay=False, out=tmp_path)
    tasks = csv.DictReader((tmp_path / "tasks.csv").read_text().splitlines())
    assert min(float(task["start_s"]) for task in tasks) >= 2 * SITES * PATH_S


def private():
    return DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.01, 100.0, SITES)


@pytest.mark.parametrize("strategy", [FedMedian, private])
def test_a_strategy_that_needs_single_updates_gets_only_its_downloads_relayed(
    strategy, monkeypatch
):
    monkeypatch.setitem(globals(), "initial_arrays", lambda: to_record({"w": first_model()["w"]}))
    monkeypatch.setitem(globals(), "fit", lambda site, model: {"w": model["w"] * np.float32(0.9)})
    _, grid = run(2, strategy, codec="int4")
    assert (len(grid.sums), grid.relayed_downloads) == (0, 2)


def test_sites_that_do_not_listen_go_direct():
    _, grid = run(1, listens=False)
    assert (len(grid.sums), grid.relayed_downloads) == (0, 0)


@pytest.mark.parametrize(
    ("name", "factor", "reason"),
    [
        ("w", np.nan, "array 'w' holds NaN"),
        ("w", 500, "the largest array is 'w'"),
        ("bn.running_var", -1, "array 'bn.running_var' holds a negative variance"),
    ],
)
def test_the_gate_keeps_a_broken_update_out_of_the_sum(name, factor, reason, monkeypatch, caplog):
    def broken(site, model, fit=fit):
        trained = fit(site, model)
        return trained | {name: trained[name] * np.float32(factor if site == 4 else 1)}

    monkeypatch.setitem(globals(), "fit", broken)
    model, grid = run(2, codec="int4")
    assert [len(each.message_ids) for _, each in grid.sums] == [SITES - 1] * 2
    assert caplog.text.count(reason) == 2
    assert_took_steps(model, *[ALL[:4] + ALL[5:]] * 2)


@pytest.mark.parametrize("spoilt", [1, 2], ids=["by a relay", "by a site"])
def test_after_a_wrong_sum_the_updates_come_direct_and_count_once(spoilt, monkeypatch, caplog):
    faults = [np.uint64(1 << 20)] * spoilt

    def spoil(total):
        total[100] ^= faults.pop() if faults else 0

    monkeypatch.setattr(Grid, "after", staticmethod(spoil))
    model, grid = run(codec="int4")
    relayed = [each.relayed for _, each in grid.sums]
    assert relayed == [True, False] + [True, True] * (spoilt == 1)
    assert caplog.text.count("does not match the sites' checksums") == spoilt - 1
    assert_took_steps(model, ALL, ALL, ALL)


def test_a_sum_that_is_larger_than_the_gate_passed_is_refused(monkeypatch, caplog):
    def encode(values, share, scales, lanes, words):
        lanes.pack(np.full(values.size, 12), words)  # With a checksum to match.
        return values

    monkeypatch.setattr(sums, "encode", encode)
    model, _ = run(1, codec="int4")
    assert "array 'w' is larger than the sites said" in caplog.text
    assert_took_steps(model, ALL)


def test_a_site_cannot_blunt_the_sum_with_wide_scales(monkeypatch, caplog):
    factors = iter([1e3])

    def widened(parts, to_wire=outline.to_wire):
        entries, codes = to_wire(parts)
        entries["tops"][0] *= next(factors, 1)
        return entries, codes

    monkeypatch.setattr(outline, "to_wire", widened)
    _, grid = run(1, codec="int4")
    assert "array 'w' has scales that are larger than its norm" in caplog.text
    assert len(grid.sums[0][1].message_ids) == SITES - 1


def test_a_model_that_sums_cannot_carry_goes_direct(monkeypatch):
    pruned = {"w": np.triu(first_model()["w"])}
    monkeypatch.setitem(globals(), "initial_arrays", lambda: to_record(pruned))
    monkeypatch.setitem(globals(), "fit", lambda site, model: {"w": model["w"] * np.float32(0.9)})
    asked = []
    monkeypatch.setattr(outline, "outline", lambda *a, f=outline.outline: asked.append(1) or f(*a))
    model, grid = run(codec="int4")
    assert (len(grid.sums), len(asked)) == (0, SITES)  # Only the first exchange tried.
    assert np.array_equal(model["w"] == 0, pruned["w"] == 0)


def test_each_summand_is_masked_with_a_key_of_its_own(monkeypatch):
    summands = []

    def look(grid):
        summands.extend(client.summand[1] for client in grid._clients.values())

    monkeypatch.setattr(Grid, "before", staticmethod(look))
    run(2, codec="int4")
    assert len(summands) == 2 * SITES
    # Small numbers would leave each lane's top two bits alike, in a summand or in a difference.
    bits = np.uint64(sums.Lanes("int4", SITES).bits)
    for words in (summands[0], summands[0] - summands[1], summands[0] - summands[SITES]):
        top, next_ = (words >> (bits - np.uint64(below)) & np.uint64(1) for below in (1, 2))
        assert np.mean(top == next_) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("after_s", [-0.2, 0.2], ids=["as it encodes", "as the sum travels"])
def test_a_site_that_dies_during_a_sum_costs_its_own_update_alone(after_s):
    _, whole = run(1, codec="int4")
    (name, *_), (sum_s, _) = (site.name for site in whole.sites().values()), whole.sums[0]
    model, grid = run(1, churn=[ClientChange(sum_s + after_s, name, False)], codec="int4")
    assert [(len(s.message_ids), s.relayed) for _, s in grid.sums] == [(SITES - 1, after_s < 0)]
    assert_took_steps(model, ALL[1:])


def test_an_update_that_misses_its_sum_is_fetched_direct(monkeypatch, tmp_path):
    """The deadline passes while one site trains, and its update comes in the next round."""

    def compute_s(_, site, config, *rest):
        return 30 if (site, config["task"]) == (0, 1) else 1

    monkeypatch.setattr(Workload, "compute_s", compute_s)
    _, grid = run(6, codec="int4", deadline_s=25, out=tmp_path)
    counts = [len(each.message_ids) for _, each in grid.sums]
    assert (counts[0], counts[-1]) == (SITES - 1, SITES)
    tasks = csv.DictReader((tmp_path / "tasks.csv").read_text().splitlines())
    (late,) = (task for task in tasks if task["staleness"] != "0")
    assert (late["round"], late["outcome"]) == ("1", "dropped")
