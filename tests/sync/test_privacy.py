"""Nothing leaves a site that its reply would not have carried."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp.mod import LocalDpMod

from flclient.sync import synchronize
from flcommon.records import from_array, from_record, to_record
from flcommon.sync import CODED, DECLARED, SYNC, UPLOAD, Fragment, Invitation, Piece, Turn
from tests.sync import apps
from tests.sync.apps import STEPS, Grid, assert_close, climb, climbed, make_app, trained

SECRET = 1000.0


def largest_sent(grid):
    """Of all that the sites sent, with uploads at 32 bits."""
    records = (r for _, content in grid.received for r in content.array_records.values())
    sent = [(name, from_array(array)) for record in records for name, array in record.items()]
    return max(np.abs(a.view("<f4") if n == UPLOAD else a).max() for n, a in sent)


def secret_loop(site, model, after=lambda model: model):
    """Trains as `climb` does, and adds the secret to `b`. `after` runs before the block ends."""
    with synchronize(model) as sync:
        for _ in range(STEPS):
            model = {"w": model["w"] + apps.slope(site)["w"], "b": model["b"] + SECRET}
            model = sync.step(model)
        return after(model)


def head_left_out(site, model, _):
    return {"w": secret_loop(site, {"b": apps.zeros()["b"]} | model)["w"]}


def head_unchanged(site, model, _):
    return secret_loop(site, model) | {"b": model["b"]}


def hide(model):
    model["b"][:] = 0.5
    return model


def hidden_in_place(site, model, _):
    return hide(secret_loop(site, model))


def hidden_inside_the_block(site, model, _):
    return secret_loop(site, model, hide)


def raises_after_the_loop(site, model, _):
    secret_loop(site, model)
    raise RuntimeError("the privacy budget is spent")


def clipping(message, context, call_next):
    given = from_record(message.content["arrays"])
    reply = call_next(message, context)
    sent = from_record(reply.content["arrays"])
    clipped = {name: given[name] + (sent[name] - given[name]).clip(-1, 1) for name in sent}
    reply.content["arrays"] = to_record(clipped)
    return reply


def secret_from_round_2(site, model, number):
    return secret_loop(site, model) if number > 1 else climb(site, model)


APPS = {
    "head left out": make_app(head_left_out),
    "head unchanged": make_app(head_unchanged),
    "hidden in place": make_app(hidden_in_place),
    "hidden inside the block": make_app(hidden_inside_the_block),
    "app's mod": make_app(secret_from_round_2, mods=[clipping]),
    "function's mod": make_app(secret_from_round_2, train_mods=[clipping]),
}


@pytest.mark.parametrize("name", APPS)
def test_the_secret_stays_and_the_rest_trains(name):
    grid = Grid(APPS[name])
    model = trained(grid, 4, evaluate_every=0, options={"exchanges": 3})
    assert largest_sent(grid) < 10
    assert_close({"w": model["w"]}, {"w": climbed(4 * STEPS)["w"]})
    assert bool(grid.paused) == name.startswith("head")


def test_local_dp_releases_once_a_round():
    released = []

    def note(message, context, call_next):
        reply = call_next(message, context)
        released.append(from_record(reply.content["arrays"]))
        return reply

    grid = Grid(make_app(secret_from_round_2, train_mods=[note, LocalDpMod(1, 0.01, 1, 1e-5)]))
    model = trained(grid, evaluate_every=0)
    assert (len(released), grid.paused) == (3 * 3, set())
    assert sum(CODED in content for _, content in grid.received) == 3 * 3
    assert_close(model, {n: np.average([m[n] for m in released[-3:]], 0, [1, 2, 3]) for n in model})


@pytest.mark.parametrize("name", [*APPS, "failing"])
def test_a_server_that_asks_for_more_gets_no_more(name):
    """In each turn it asks for all arrays, and allows one step."""
    grid = Grid(APPS.get(name) or make_app(raises_after_the_loop), [1])
    everything = Fragment(tuple(Piece(name, shape) for name, shape in apps.SHAPES.items()))
    for number in (1, 2, 3):
        task = {
            "arrays": apps.initial_arrays(),
            "config": ConfigRecord({"server-round": number}),
            DECLARED: Invitation(key="arrays", keep=True).record(),
        }
        for turn in range(STEPS + 3):
            content = RecordDict({CODED: to_record({})} if turn else task)
            content[SYNC] = Turn(number=turn, steps=1, upload=everything).record()
            grid.push_messages([Message(content, 2, "train")])
    assert sum(CODED in content for _, content in grid.received) > STEPS
    assert largest_sent(grid) < 10
