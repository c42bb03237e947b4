"""Tasks and transfers through connections that break, on loopback."""

import math
import random
import threading
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from flserver import deploy
from flserver.grids.stream import StreamGrid
from tests.support import streams
from tests.support.streams import (
    PATIENCE_S,
    HeldApp,
    exchange,
    model,
    node_of,
    reply_to,
    task,
    until,
)

ANY_PORT = "127.0.0.1:0"


def train_through_links(reset_every_s):
    """Three rounds of two sites, with tasks of 0.6 s and transfers of 0.25 s if disturbed."""
    trained, over = Counter(), threading.Event()
    task_s, rate = (0.6, 4e6) if reset_every_s else (0, 1e12)

    def app(factor):
        def train(message, _):
            trained[factor, message.metadata.message_type] += 1
            time.sleep(task_s * (message.metadata.message_type == "train"))
            arrays = ArrayRecord({"w": Array(message.content["arrays"]["w"].numpy() * factor + 1)})
            content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
            return Message(content, reply_to=message)

        return train

    def disturb(link, chance):
        while reset_every_s and not over.wait(reset_every_s * chance.uniform(0.5, 1.5)):
            link.reset()

    initial = ArrayRecord({"w": Array(np.linspace(0, 1, 250_000, dtype=np.float32))})
    with StreamGrid(ANY_PORT) as grid:
        links = {factor: streams.Link(grid.address, rate, rate) for factor in (1, 2)}
        sites = [streams.serve(link.address, f"s{n}", app(n)) for n, link in links.items()]
        for seed, link in links.items():
            threading.Thread(target=disturb, args=(link, random.Random(seed)), daemon=True).start()
        result = deploy.start(None, grid, initial, 3, method="smartflow", min_clients=2)
        assert (sorted(grid.sites()), grid.refused) == ([2, 3], 0)
    over.set()
    assert [site.result(PATIENCE_S) for site in sites] == [None, None]
    sent = sum(sum(link.bytes.values()) for link in links.values())
    return result.arrays["w"].numpy(), trained, sent, min(link.resets for link in links.values())


def test_a_run_with_resets_all_along_equals_an_undisturbed_one():
    expected, _, needed, _ = train_through_links(None)
    weights, trained, sent, resets = train_through_links(0.3)
    np.testing.assert_array_equal(weights, expected)
    assert trained == {(n, kind): 3 for n in (1, 2) for kind in ("train", "evaluate")}
    assert resets >= 6
    assert sent < 1.3 * needed


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_transfer_goes_on_from_where_it_was_cut(direction):
    with StreamGrid(ANY_PORT) as grid:
        link = streams.Link(grid.address, 4e6, 4e6)
        link.limits[direction] = 1e6
        streams.serve(link.address, "a")
        (task_id,) = grid.push_messages([task(node_of(grid, "a"), model(500_000))])
        until(lambda: link.bytes[direction] >= 1e6)
        time.sleep(0.3)  # A reset also loses what the receiver has yet to read.
        link.freeze()
        link.limits[direction] = math.inf
        link.reset()
        content = reply_to(grid, task_id).content
    assert np.all(content["arrays"]["w0"].numpy() == 1) and content["metrics"]["tasks"] == 1
    assert link.bytes[direction] < 2.3e6


def test_a_link_that_goes_silent_costs_no_task_and_tasks_stay_in_order():
    with StreamGrid(ANY_PORT, silence_s=3) as grid:
        link = streams.Link(grid.address)
        streams.serve(link.address, "a")
        node = node_of(grid, "a")
        exchange(grid, task(node))
        link.freeze()
        task_ids = grid.push_messages([task(node), task(node)])
        assert [reply_to(grid, i).content["metrics"]["tasks"] for i in task_ids] == [2, 3]


def test_a_long_task_outlasts_an_outage_that_is_longer_than_the_limit_on_silence():
    with StreamGrid(ANY_PORT, silence_s=0.6) as grid:
        link, app = streams.Link(grid.address), HeldApp()
        streams.serve(link.address, "a", app)
        (task_id,) = grid.push_messages([task(node_of(grid, "a"))])
        assert app.started.wait(PATIENCE_S)
        time.sleep(3)
        link.down = True
        link.reset()
        app.release.set()
        time.sleep(1)
        link.down = False
        assert reply_to(grid, task_id).has_content()


def test_a_site_that_stays_away_fails_its_tasks_and_returns_with_its_state():
    with StreamGrid(ANY_PORT, silence_s=1) as grid:
        link = streams.Link(grid.address)
        streams.serve(link.address, "a")
        node = node_of(grid, "a")
        exchange(grid, task(node))
        link.down = True
        link.reset()
        task_ids = grid.push_messages([task(node), task(node)])
        assert all("did not come back" in reply_to(grid, i).error.reason for i in task_ids)
        assert "not connected" in exchange(grid, task(node)).error.reason
        link.down = False
        assert exchange(grid, task(node_of(grid, "a"))).content["metrics"]["tasks"] == 2


def test_a_site_that_restarts_fails_its_task_at_once():
    with StreamGrid(ANY_PORT, silence_s=3600) as grid:
        died = streams.RawClient(grid.address, "a")
        (task_id,) = grid.push_messages([task(node_of(grid, "a"))])
        died.close(goodbye=False)
        with closing(streams.RawClient(grid.address, "a")):
            assert "a new process joined" in reply_to(grid, task_id).error.reason


def test_a_site_in_a_long_task_joins_a_resumed_server_which_never_sees_the_old_reply():
    address, app = f"127.0.0.1:{streams.free_port()}", HeldApp()
    streams.serve(address, "a", app)
    with pytest.raises(KeyboardInterrupt), StreamGrid(address) as grid:
        grid.push_messages([task(node_of(grid, "a"))])
        assert app.started.wait(PATIENCE_S)
        raise KeyboardInterrupt
    with StreamGrid(address) as grid:
        (task_id,) = grid.push_messages([task(node_of(grid, "a"))])
        app.release.set()
        assert reply_to(grid, task_id).content["metrics"]["tasks"] == 2
        assert grid.refused == 0


def test_a_site_that_is_between_connections_still_gets_the_goodbye():
    with StreamGrid(ANY_PORT) as grid:
        link = streams.Link(grid.address)
        site = streams.serve(link.address, "a")
        exchange(grid, task(node_of(grid, "a")))
        link.down = True
        link.reset()
        threading.Timer(0.2, setattr, (link, "down", False)).start()
    assert site.result(PATIENCE_S) is None
