"""Flower's strategies as stage 1, and what its privacy wrappers promise."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.serverapp import strategy as stock
from flwr.supercore import privacy_accounting as accounting

from flcommon.records import from_record, to_record
from flserver.aggregation.stage1 import Stage1
from flserver.config import TrainingConfig
from flserver.training import App
from hybridflow_utils.errors import InputError
from tests.support.scripted import Client, ScriptedGrid, run, train, train_with

CLIP = 0.01
ServerClipping = stock.DifferentialPrivacyServerSideFixedClipping
ClientClipping = stock.DifferentialPrivacyClientSideFixedClipping


def sites(**more):
    return ScriptedGrid(a=Client(10), b=Client(10), c=Client(10), **more)


def moved(outcome):
    return np.linalg.norm(from_record(outcome.arrays)["w"])


class Counting(stock.FedAvg):
    def __init__(self):
        super().__init__()
        self.senders = []

    def aggregate_train(self, server_round, replies):
        self.senders.append(sorted(reply.metadata.src_node_id for reply in replies))
        return super().aggregate_train(server_round, replies)


class Ledger:
    """An accountant that counts. Flower's own needs a further library."""

    config = accounting.PrivacyConfig(
        target_delta=1e-5,
        population_size=2,
        neighboring_relation=accounting.NeighboringRelation.ADD_OR_REMOVE_ONE,
        sampling_method=accounting.SamplingMethod.NO_AMPLIFICATION,
    )
    releases = 0

    def compose(self, _):
        self.releases += 1

    def would_exceed(self, _):
        return self.releases + 1 > self.config.max_epsilon

    def get_privacy_spent(self):
        return SimpleNamespace(epsilon=0.0, delta=0.0, num_releases=self.releases)

    def state_dict(self):
        return {"releases": self.releases}

    def load_state_dict(self, state):
        self.releases = state["releases"]


def die(*_):
    raise ConnectionError


#: Flower cannot clip whole numbers, so this model has weights alone.
WEIGHTS = {"w": np.zeros((20, 40), np.float32)}


@pytest.mark.parametrize("method", ["hybridflow", "history", "drop", "tuned", "smartflow"])
def test_a_private_round_clips_one_update_of_every_client(method):
    inner = Counting()
    grid = sites(slow=Client(45, goal=5.0))
    outcome = train_with(ServerClipping(inner, 0, CLIP, 4), grid, WEIGHTS, method, rounds=8)
    assert moved(outcome) <= 8 * CLIP * 1.001
    assert inner.senders == [[2, 3, 4, 5]] * 8


@pytest.mark.parametrize("method", ["hybridflow", "tuned"])
def test_an_update_past_its_deadline_stays_out_of_a_private_model(method):
    strategy = ServerClipping(stock.FedAvg(), 0, CLIP, 3)
    outcome = train_with(strategy, sites(d=Client(25)), WEIGHTS, method, rounds=6, deadline_s=20)
    assert 0 < moved(outcome) <= 6 * CLIP * 1.001
    assert {(row.n_async, row.n_merged_late) for row in outcome.rounds} == {(0, 0)}


def test_nothing_is_released_with_too_few_updates_for_the_noise():
    strategy = ServerClipping(stock.FedAvg(), 1, CLIP, 4)
    assert moved(train_with(strategy, sites(d=Client(tamper=die)), WEIGHTS, rounds=2)) == 0


def released(inner, wrapper=ServerClipping, rounds=1, **odd):
    """The noiseless model of three clients that barely move and an odd one."""
    grid = ScriptedGrid(**{name: Client(goal=1e-9) for name in "abc"}, odd=Client(**odd))
    outcome = train_with(wrapper(inner, 0, CLIP, 4), grid, WEIGHTS, rounds=rounds)
    assert outcome.summary.updates_refused == 0
    return outcome


@pytest.mark.parametrize("wrapper", [ServerClipping, ClientClipping])
@pytest.mark.parametrize("examples", [0, 10, 10**4, 10**9, np.nan])
@pytest.mark.parametrize("goal", [1, 1e12])
def test_any_site_moves_a_private_model_by_its_share_of_the_norm(wrapper, examples, goal):
    outcome = released(stock.FedAvg(), wrapper, goal=goal, examples=examples)
    assert moved(outcome) == pytest.approx(CLIP / 4, rel=1e-3)


@pytest.mark.parametrize("goal", [0, np.nan, np.inf])
def test_an_empty_or_unsound_update_does_not_withhold_a_release(goal):
    alike = moved(released(stock.FedAvg(), goal=1e-9))
    assert moved(released(stock.FedAvg(), goal=goal)) == pytest.approx(0.75 * alike, rel=1e-3)


def test_momentum_sees_only_the_noised_mean(monkeypatch):
    """With the noise given, each model is then a function of the models before it."""
    monkeypatch.setattr(np.random, "normal", lambda _, __, shape: np.ones(shape))
    inner = stock.FedAvgM(server_momentum=0.9)
    model = from_record(released(inner, rounds=2, goal=1e-9).arrays)["w"]
    assert model == pytest.approx(1 + 0.9 + 1, abs=CLIP)


def test_a_strategy_that_is_no_mean_is_refused_under_a_wrapper():
    with pytest.raises(InputError, match="sized for a mean, which Krum is not"):
        released(stock.Krum())


def test_an_exhausted_budget_ends_the_run_with_its_last_model(tmp_path):
    def start(allowed, out):
        ledger = Ledger()
        ledger.config = replace(ledger.config, max_epsilon=allowed)
        strategy = ServerClipping(stock.FedAvg(), 1e-9, CLIP, 2, accountant=ledger)
        grid = ScriptedGrid(a=Client(), b=Client(examples=99))
        return train_with(strategy, grid, WEIGHTS, out=out, resume=True, rounds=9)

    for allowed in (3, 3, 4):
        outcome = start(allowed, tmp_path)
        assert outcome.summary.rounds == allowed
        assert moved(outcome) == pytest.approx(allowed * CLIP, rel=1e-3)
    with pytest.raises(InputError, match="allows no round"):
        start(0.5, None)


def test_no_codec_rounds_an_update_that_its_client_has_clipped():
    strategy = ClientClipping(stock.FedAvg(), 0, CLIP, 3)
    assert train_with(strategy, sites(), WEIGHTS, rounds=1).summary.codec == "none"
    with pytest.raises(InputError, match="clipping norm"):
        train_with(strategy, sites(), WEIGHTS, codec="int8")


def test_a_private_sample_does_not_follow_from_the_seed():
    def samples():
        inner = Counting()
        inner.fraction_train = 0.5
        train_with(ServerClipping(inner, 0, CLIP, 2), sites(d=Client()), WEIGHTS, rounds=30)
        return inner.senders

    assert samples() != samples()


def test_the_budget_counts_releases_across_a_retry_and_a_resume(tmp_path):
    def fail_once(task, *_):
        if task == 1:
            die()

    grid = ScriptedGrid(a=Client(tamper=fail_once), b=Client(tamper=fail_once))
    for rounds in (2, 5):
        ledger = Ledger()
        strategy = ServerClipping(stock.FedAvg(), 1, CLIP, 2, accountant=ledger)
        train_with(strategy, grid, WEIGHTS, out=tmp_path, resume=True, rounds=rounds)
    assert ledger.releases == 5


@pytest.mark.parametrize("killed_in", [1, 3])
def test_a_release_that_no_checkpoint_followed_stays_in_the_budget(tmp_path, killed_in):
    class Killed(stock.FedAvg):
        def configure_evaluate(self, server_round, *_):
            if server_round == killed_in:
                raise KeyboardInterrupt
            return []

    def start(strategy):
        private = ServerClipping(strategy, 1, CLIP, 2, accountant=Ledger())
        app = App(to_record(WEIGHTS), private, evaluate_every=1)
        grid = ScriptedGrid(a=Client(), b=Client())
        train(grid, app, "tuned", TrainingConfig(rounds=4), tmp_path, resume=True)
        return private.accountant.releases

    with pytest.raises(KeyboardInterrupt):
        start(Killed())
    assert start(stock.FedAvg(fraction_evaluate=0)) == 4 + 1


def test_a_wrapper_in_a_config_is_refused_without_its_strategy():
    args = {"strategy": "FedAvg", "noise_multiplier": 1, "clipping_norm": 1}
    wrapper = {"name": ServerClipping.__name__, "args": args | {"num_sampled_clients": 3}}
    with pytest.raises(InputError, match="function that builds"):
        run(sites(), strategy=wrapper)


@pytest.mark.parametrize("codec", ["none", "int4"])
@pytest.mark.parametrize("name", ["FedAdagrad", "FedTrimmedAvg", "MultiKrum", "Bulyan"])
def test_the_other_strategies_learn(name, codec):
    """One plain step gives an accuracy of 0.5."""
    outcome = run(
        sites(d=Client(10)), codec=codec, rounds=150, target_accuracy=0.9, strategy={"name": name}
    )
    assert outcome.summary.final_accuracy > 0.9


@pytest.mark.parametrize("method", ["hybridflow", "history", "drop", "tuned"])
@pytest.mark.parametrize("kind", [stock.FedMedian, stock.Krum, stock.FedTrimmedAvg])
@pytest.mark.parametrize("seconds", [1, 45])
def test_no_update_goes_round_a_robust_strategy(method, kind, seconds):
    grid = sites(d=Client(10), poisoner=Client(seconds, goal=-5.0))
    outcome = train_with(kind(), grid, WEIGHTS, method, rounds=12, codec="none")
    assert from_record(outcome.arrays)["w"].mean() == pytest.approx(1 - 0.5**12)


def test_the_global_generator_is_left_as_it_was():
    random.seed(5)
    before = random.getstate()
    run(sites(), rounds=2, strategy={"name": "FedAvg", "args": {"fraction_train": 0.7}})
    assert random.getstate() == before


def test_a_sample_too_small_for_the_noise_is_refused_at_once():
    with pytest.raises(InputError, match=r"sized for 10 clients.* samples 3"):
        train_with(ServerClipping(stock.FedAvg(), 1, CLIP, 10), sites(), WEIGHTS)


def test_a_later_round_with_too_small_a_sample_is_not_released():
    def leave(*_):
        grid.clients[4][1].present = False

    grid = ScriptedGrid(a=Client(), b=Client(), c=Client(tamper=leave))
    outcome = train_with(ServerClipping(stock.FedAvg(), 0, CLIP, 3), grid, WEIGHTS, rounds=5)
    assert moved(outcome) == pytest.approx(CLIP, rel=1e-3)


def test_a_resume_keeps_a_new_clipping_norm(tmp_path):
    for rounds, norm in ((1, CLIP), (2, 5 * CLIP)):
        strategy = ServerClipping(stock.FedAvg(), 0, norm, 3)
        outcome = train_with(strategy, sites(), WEIGHTS, out=tmp_path, resume=True, rounds=rounds)
    assert moved(outcome) == pytest.approx(6 * CLIP, rel=1e-3)


def test_a_resume_goes_on_from_an_adapted_clipping_norm(tmp_path):
    def adapted_norm(out, *rounds):
        for count in rounds:
            strategy = stock.DifferentialPrivacyServerSideAdaptiveClipping(
                stock.FedAvg(), 0, 3, clipped_count_stddev=0
            )
            train_with(strategy, sites(), WEIGHTS, out=out, resume=True, rounds=count)
        return strategy.clipping_norm

    assert adapted_norm(tmp_path / "parts", 2, 4) == adapted_norm(tmp_path / "whole", 4) != 0.1


def test_a_metric_cannot_turn_the_model_into_nan():
    def report_loss(task, _, metrics):
        metrics["train_loss"] = np.nan if task == 2 else 1.0

    grid = ScriptedGrid(a=Client(tamper=report_loss), b=Client(tamper=report_loss))
    outcome = train_with(stock.QFedAvg(1.0), grid, WEIGHTS, "smartflow", rounds=3)
    assert 0 < moved(outcome) < np.inf


def test_saved_state_does_not_change_with_the_strategy():
    strategy = stock.FedAvg()
    strategy.moments = {"w": np.zeros(2)}
    (saved,) = Stage1(strategy).state()["arrays"]
    strategy.moments["w"] += 1
    assert not saved["moments"]["w"].any()
