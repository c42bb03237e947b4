"""Sites that are slow, fail, lie or come and go, while the others exchange."""

import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, MetricRecord

from flclient.sync import synchronize
from flcommon.records import from_record, to_record
from flcommon.sync import CODED, SYNC, UPLOAD
from flserver.aggregation.outer_step import OuterStep
from flserver.results import checkpoint
from tests.support.scripted import first_model
from tests.sync import apps
from tests.sync.apps import STEPS, Grid, assert_close, climbed, make_app, ones, rows, trained

LEVERS = {
    "split": {"options": {"split": False}},
    "exchanges": {"options": {"exchanges": 3}},
    "once": {"options": {"exchanges": 1}},
    "codec": {"codec": "int4"},
    "auto": {"codec": "auto"},
    "momentum": {"options": {"momentum": 0.5, "whiten": True}},
    "evaluation": {"evaluate_every": 0},
}
FAULTS = ["error", "nan", "huge", "damaged", "hang", "restart", "away"]
LONG_S = 10_000


def failing(site, number, step, fault):
    """An app in which `fault` is called, and its result added, once."""

    def fit(own, model, now):
        is_due = (own, now) == (site, number)
        return ones(own, model, now, lambda at: is_due and at == step and fault())

    return make_app(fit)


def out_of_memory():
    raise MemoryError("out of memory")


def outcomes(folder, site):
    return [row["outcome"] for row in rows(folder, client=f"site{site}")]


def test_unrelated_errors_undo_nothing(tmp_path):
    fails = {(2, 3), (5, 0), (9, 2)}  # of 60 calls

    def fit(site, model, number):
        return ones(site, model, number, lambda at: at == 9 and (number, site) in fails and 1 / 0)

    means = []
    note = lambda _, arrays, __: means.append(arrays["w"].numpy().mean())  # noqa: E731
    apps.start(
        Grid(make_app(fit), [1] * 4), 15, options={"exchanges": 4}, out=tmp_path, on_round=note
    )
    assert len(rows(tmp_path, outcome="failed")) == len(fails)
    assert np.diff(means).min() > 0.6
    assert means[-1] == pytest.approx(15, abs=0.3)


def test_the_mean_goes_on_without_a_site_that_failed():
    model = trained(Grid(failing(2, 2, 0, out_of_memory)), options={"exchanges": 1})
    assert model["w"] == pytest.approx(3, 1e-5)


@pytest.mark.parametrize("exchanges", [None, 1, 3])
@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_an_unsound_upload_is_kept_out_and_its_site_goes_on(tmp_path, exchanges, value):
    grid = Grid(failing(0, 2, 5, lambda: value))
    model = trained(grid, 4, out=tmp_path, options={"exchanges": exchanges})
    assert model["w"] == pytest.approx(4, abs=0.2)
    assert outcomes(tmp_path, 0)[2:] == ["merged"] * 2
    assert outcomes(tmp_path, 1) == ["merged"] * 4


DAMAGE = {
    "short": lambda content: content[CODED].update({UPLOAD: Array(np.zeros(7, np.uint8))}),
    "header": lambda content: setattr(content[CODED][UPLOAD], "data", b"\x93NUMPY"),
    "missing": lambda content: content.pop(CODED),
    "record": lambda content: content.update({CODED: ConfigRecord()}),
    "progress": lambda content: content.update({SYNC: ConfigRecord({"json": "{"})}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_upload_ends_one_call(tmp_path, damage):
    uploads = itertools.count()

    def tamper(site, reply):
        if site == 0 and reply.has_content() and CODED in reply.content and next(uploads) == 3:
            DAMAGE[damage](reply.content)

    model = trained(Grid(make_app(ones), tamper=tamper), 4, out=tmp_path)
    assert model["w"] == pytest.approx(4, abs=0.2)
    assert outcomes(tmp_path, 0) == ["merged", "refused", "merged", "merged"]


def test_a_damaged_turn_ends_the_call_though_the_loop_catches_errors(tmp_path):
    caught = []

    def fit(site, model, _):
        with synchronize(model) as sync:
            for _ in range(STEPS):
                try:
                    model = sync.step({name: array + 1 / STEPS for name, array in model.items()})
                except Exception as error:
                    caught.append(error)
        return model

    class Damaging(Grid):
        turns = itertools.count()

        def _push(self, message):
            is_turn = message.metadata.dst_node_id == 2 and message.content.keys() == {SYNC, CODED}
            if is_turn and message.content[CODED] and next(self.turns) == 1:
                message.content[CODED] = to_record({"0": np.zeros(3, np.uint8)})
            return super()._push(message)

    assert trained(Damaging(make_app(fit)), out=tmp_path)["w"] == pytest.approx(3, abs=0.2)
    assert outcomes(tmp_path, 0) == ["merged", "failed", "merged"]
    assert not caught


def hanging(site, number, step, seconds):
    """A grid on which a site answers nothing for a while, from a step of its loop on."""
    until_s = [0.0]

    def hang():
        until_s[0] = grid.now() + seconds

    def delay(own, _):
        return max(until_s[0] - grid.now(), 0) if own == site else 0

    grid = Grid(failing(site, number, step, hang), tamper=delay)
    return grid


@pytest.mark.parametrize("exchanges", [None, 3])
def test_the_others_train_on_while_a_site_hangs_and_it_comes_back(tmp_path, exchanges):
    grid = hanging(0, 2, 5, 63)
    options = {"exchanges": exchanges}
    model = trained(grid, 8, out=tmp_path, deadline_s=60, options=options, evaluate_every=0)
    assert outcomes(tmp_path, 2) == ["merged"] * 8
    assert outcomes(tmp_path, 0)[-1] == "merged"
    assert model["w"] == pytest.approx(8, abs=0.3)


def test_an_overdue_call_goes_on_though_no_other_site_pauses(tmp_path):
    def undeclared(_, model, __):
        return {name: array + 1 for name, array in model.items()}

    grid = hanging(0, 2, 5, 63)
    for host in grid.hosts[1:]:
        host.app = make_app(undeclared)
    apps.start(grid, 9, out=tmp_path, deadline_s=60, options={"exchanges": 3}, evaluate_every=0)
    assert set(outcomes(tmp_path, 0)) == {"merged"}
    assert rows(tmp_path, client="site0", round="9")


def test_one_site_trains_on_with_full_steps_while_most_hang():
    def fit(site, model, number):
        return ones(site, model, number, lambda _: site and number == 2 and hung.add(site))

    hung, means = set(), []
    grid = Grid(make_app(fit), tamper=lambda site, _: LONG_S * (site in hung))
    note = lambda _, arrays, __: means.append(arrays["w"].numpy().mean())  # noqa: E731
    apps.start(grid, 4, deadline_s=60, on_round=note, options={"exchanges": 3}, evaluate_every=0)
    grid.close()
    assert np.diff(means) == pytest.approx([1 / 6, 1, 1], 1e-4)


def test_a_site_that_hangs_in_the_last_exchange_costs_only_its_own_change():
    ended = set()

    def fit(site, model, number):
        ended.add((site, number))
        return ones(site, model, number)

    def delay(site, reply):
        is_flush = CODED in reply.content and (0, 2) in ended
        return LONG_S * (site == 0 and is_flush)

    grid = Grid(make_app(fit), bytes_per_s=1e4, tamper=delay)
    model = trained(grid, 2, deadline_s=60, options={"exchanges": 1}, evaluate_every=0)
    assert_close(model, {name: array + 1 + 5 / 6 for name, array in apps.zeros().items()})


def test_an_exchange_stops_waiting_though_one_site_failed_and_one_hangs():
    def fit(site, model, number):
        steps = []

        def at_step(step):
            steps.append(grid.now())
            if (number, step) == (2, 1):
                hung.add(site) if site == 0 else site == 2 and out_of_memory()

        model = ones(site, model, number, at_step)
        took_s[site, number] = steps[-1] - steps[0]
        return model

    hung, took_s = set(), {}
    grid = Grid(make_app(fit), [1, 0.9, 1, 1.1], tamper=lambda site, _: LONG_S * (site in hung))
    apps.start(grid, 2, deadline_s=600, options={"exchanges": 3}, evaluate_every=0)
    grid.close()
    assert took_s[3, 2] < 60


@pytest.mark.parametrize("exchanges", [None, 1])
def test_a_site_that_restarts_between_rounds_loses_only_what_it_had_not_sent(tmp_path, exchanges):
    grid = Grid(make_app(ones))
    restart = lambda number, *_: number == 2 and grid.restart(1)  # noqa: E731
    settings = {"on_round": restart, "evaluate_every": 0, "options": {"exchanges": exchanges}}
    model = trained(grid, 4, out=tmp_path, **settings)
    assert model["w"] == pytest.approx(4, abs=1e-4 if exchanges else 1 / 6)
    assert outcomes(tmp_path, 1) == ["merged"] * 4


def test_a_site_joins_late():
    grid = Grid(apps.climbing, [1, 1, 1.1])
    grid.away = {2}
    join = lambda number, *_: number == 2 and grid.away.clear()  # noqa: E731
    model = trained(grid, 4, on_round=join, evaluate_every=0, options={"exchanges": 3})
    # Until its first call ends it counts as the mean of the others, which leaves them 2/3.
    parts = climbed((2 + 2 / 3) * STEPS, sites=2), climbed([STEPS, STEPS, 2 * STEPS])
    assert_close(model, {name: sum(part[name] for part in parts) for name in model})
    assert grid.paused == {0, 1, 2}


@pytest.mark.parametrize("seconds", [[1] * 6, [3] + [1] * 5])
def test_sampled_sites_leave_nothing_unsent(tmp_path, seconds):
    random.seed(0)
    grid, means = Grid(make_app(ones), seconds), []
    note = lambda _, arrays, __: means.append(arrays["w"].numpy().mean())  # noqa: E731
    apps.start(grid, 9, out=tmp_path, on_round=note, fraction_train=0.7, evaluate_every=0)
    assert {row["outcome"] for row in rows(tmp_path)} == {"merged"}
    assert np.diff(means)[3:] == pytest.approx(1, abs=1e-4 if seconds[0] == 1 else 0.25)


def test_an_aborted_exchange_leaves_the_changes_with_the_sites(monkeypatch):
    steps, propose = itertools.count(), OuterStep.propose

    def spoiled(*arguments):
        step, velocity = propose(*arguments)
        return step * (np.nan if next(steps) == 5 else 1), velocity

    monkeypatch.setattr(OuterStep, "propose", spoiled)
    assert_close(trained(Grid(apps.climbing)), climbed(3 * STEPS))
    assert next(steps) > 5


def test_a_site_that_declares_nothing_and_starts_in_mid_round_adds_only_its_own_change():
    def undeclared(site, model, _):
        return {name: array + 1 for name, array in model.items()}

    grid = Grid(
        [make_app(undeclared), make_app(ones), make_app(ones)],
        [lambda task: 14.0 if task.content["config"]["server-round"] == 2 else 0.1, 5, 5],
    )
    means = []
    note = lambda _, arrays, __: means.append(arrays["w"].numpy().mean())  # noqa: E731
    apps.start(grid, 4, deadline_s=10, on_round=note, evaluate_every=0)
    assert np.diff(means) == pytest.approx([5 / 6, 1 + 1 / 6, 1], 1e-4)


@pytest.mark.parametrize("exchanges", [None, 1, 3])
def test_a_round_does_not_wait_for_a_slow_site_which_keeps_its_share(tmp_path, exchanges):
    grid = Grid(apps.climbing, [2.5, 1, 1])
    model = trained(grid, 10, out=tmp_path, evaluate_every=0, options={"exchanges": exchanges})
    assert max(float(row["duration_s"]) for row in rows(tmp_path, "rounds")[2:-2]) < 1.3
    slopes = np.stack([apps.slope(site)["w"].ravel() for site in range(3)], 1)
    steps = np.linalg.lstsq(slopes, model["w"].ravel())[0]
    assert steps / steps.sum() == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=0.04)


def test_an_early_stop_leaves_the_sites_fit_for_another_run():
    grid = Grid(make_app(ones), [3, 1, 1])
    score = lambda _, arrays: MetricRecord({"accuracy": float(arrays["w"].numpy().mean()) / 10})  # noqa: E731
    stopped = trained(grid, 20, evaluate_fn=score, target_accuracy=0.35)
    assert stopped["w"] == pytest.approx(4, abs=0.2)
    assert trained(grid, 2)["w"] == pytest.approx(2, 1e-5)


class Killed(Exception):
    pass


@pytest.mark.parametrize("restarts", [False, True])
def test_a_resumed_run_ends_with_the_same_model(tmp_path, restarts):
    def kill(number, *_):
        if number == 3:
            raise Killed

    settings = {"options": {"momentum": 0.5, "exchanges": 1}, "evaluate_every": 0}
    grid = Grid(apps.descending)
    with pytest.raises(Killed):
        apps.start(grid, 6, out=tmp_path, on_round=kill, **settings)
    grid = Grid(apps.descending) if restarts else grid
    resumed = trained(grid, 6, out=tmp_path, resume=True, **settings)
    assert_close(resumed, trained(Grid(apps.descending), 6, **settings), 1e-6)


def test_a_run_resumes_while_a_call_of_the_old_one_is_paused(tmp_path):
    grid = Grid(make_app(ones), [3, 1, 1])
    apps.start(grid, 8, out=tmp_path, max_time_s=7.5)
    done, saved = len(rows(tmp_path, "rounds")), checkpoint.load(tmp_path)["model"]["w"]
    model = trained(grid, done + 2, out=tmp_path, resume=True)
    assert model["w"] == pytest.approx(saved + 2, 1e-5)


@pytest.mark.parametrize("method", ["tuned", "diloco"])
def test_a_format_2_folder_resumes_with_a_declared_app(tmp_path, method):
    def fit(site, model, number):
        return model | ones(site, {"w": model["w"]}, number)

    stored = Path(__file__).parents[1] / "server" / "format-2" / method
    folder = shutil.copytree(stored, tmp_path / "run")
    saved, grid = checkpoint.load(folder)["model"]["w"], Grid(make_app(fit))
    options = {"rate": 1, "momentum": 0, "exchanges": 2}
    settings = {"method": method, "options": options, "out": folder, "resume": True}
    assert trained(grid, 6, first_model(), **settings)["w"] == pytest.approx(saved + 3, 1e-5)
    assert grid.paused == {0, 1, 2}


@pytest.mark.parametrize(("seed", "pair"), list(enumerate(itertools.combinations(LEVERS, 2))))
def test_levers_in_pairs_with_faults(tmp_path, seed, pair):
    """Every site's bowl has its bottom at 1, so the run must get there whatever befalls it."""
    rng, rounds = np.random.default_rng(seed), 7
    faults = {
        (int(rng.integers(4)), number): FAULTS[(seed + number * (1 + seed // 7)) % len(FAULTS)]
        for number in (2, 3)
    }
    hung_until_s, damaging = {}, set()

    def fit(site, model, number):
        fault = faults.get((site, number))
        with synchronize(model) as sync:
            for step in range(STEPS):
                model = {name: array + 0.06 * (1 - array) for name, array in model.items()}
                if step == 11 and fault == "error":
                    out_of_memory()
                elif step == 11 and fault in ("nan", "huge"):
                    model = {n: a * (np.nan if fault == "nan" else 1e8) for n, a in model.items()}
                elif step == 11 and fault == "hang":
                    hung_until_s[site] = grid.now() + 45
                elif step == 11 and fault == "damaged":
                    damaging.add(site)
                model = sync.step(model)
        return model

    def tamper(site, reply):
        if site in damaging and reply.has_content() and CODED in reply.content:
            damaging.remove(site)
            DAMAGE["short"](reply.content)
        return max(hung_until_s.get(site, 0) - grid.now(), 0)

    def between_rounds(number, *_):
        now = {site: fault for (site, when), fault in faults.items() if when == number}
        grid.away = {site for site, fault in now.items() if fault == "away"}
        for site in (site for site, fault in now.items() if fault == "restart"):
            grid.restart(site)

    one, other = (LEVERS[name] for name in pair)
    settings = one | other | {"options": one.get("options", {}) | other.get("options", {})}
    grid = Grid(make_app(fit), [3, 1, 1, 1.1], bytes_per_s=2e5, tamper=tamper)
    result = apps.start(
        grid, rounds, out=tmp_path, deadline_s=40, on_round=between_rounds, **settings
    )
    grid.close()
    for array in from_record(result.arrays).values():
        assert array == pytest.approx(1, abs=0.05)
    assert len(rows(tmp_path, round=str(rounds), outcome="merged")) >= 4 - len(hung_until_s)
    assert len(rows(tmp_path)) - len(rows(tmp_path, outcome="merged")) <= len(faults)
