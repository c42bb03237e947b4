"""Small apps that declare their loops, and a grid that records what its sites send.

In `climb` each step adds a site's slope. With plain means the result is then known exactly,
whenever the exchanges fall: no step may be lost, and none may count twice.
"""

import csv
import os
import signal

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flclient.mod import hybridflow_mod
from flclient.sync import synchronize
from flcommon.records import array_bytes, from_record, to_record
from flcommon.sync import SYNC, Progress
from flserver import deploy
from netsim.fixed_grid import FixedGrid, FixedSite

STEPS = 24
PLAIN = {"rate": 1, "momentum": 0, "whiten": False, "average": False}
SHAPES = {"w": (64, 96), "b": (64,)}
_SLOPES = [
    {name: rng.uniform(0.005, 0.015, shape).astype(np.float32) for name, shape in SHAPES.items()}
    for rng in map(np.random.default_rng, range(8))
]


def zeros(dtype=np.float32):
    return {name: np.zeros(shape, dtype) for name, shape in SHAPES.items()}


def initial_arrays():
    return to_record(zeros())


def slope(site):
    return _SLOPES[site]


def climb(site, model, number=0, steps=STEPS, names=SHAPES, at_step=lambda step: None):
    trained = {name: model[name] for name in names}
    with synchronize(trained) as sync:
        for step in range(steps):
            at_step(step)
            trained = sync.step({name: a + slope(site)[name] for name, a in trained.items()})
    return model | trained


def climbed(steps, sites=3):
    """FedAvg's model after so many steps of each site, or of all."""
    shares = np.arange(1, sites + 1) / sum(range(1, sites + 1))
    weights = shares * steps
    return {name: sum(w * slope(n)[name] for n, w in enumerate(weights)) for name in SHAPES}


def ones(site, model, number, at_step=lambda step: None):
    """Every site adds 1 in a call, so that the model counts the training that was merged."""
    with synchronize(model) as sync:
        for step in range(STEPS):
            extra = at_step(step) or 0
            model = sync.step({name: array + 1 / STEPS + extra for name, array in model.items()})
    return model


def descend(site, model, number=0, steps=STEPS):
    """Down a bowl that differs between the sites, so that it matters when they exchange."""
    with synchronize(model) as sync:
        for _ in range(steps):
            model = sync.step(descent_step(site, model))
    return model


def descent_step(site, model):
    return {n: a + 0.02 * (1 + site) * (100 * slope(site)[n] - a) for n, a in model.items()}


def assert_close(model, expected, tolerance=1e-4):
    """Relative to each array's largest value."""
    assert model.keys() == expected.keys()
    for name, array in expected.items():
        most = tolerance * np.abs(array).max()
        np.testing.assert_allclose(model[name], array, 0, most, err_msg=name)


def make_app(fit, mods=(), train_mods=()):
    """`fit(site, model, round)` gives the reply's arrays. Site n has n + 1 examples."""
    app = ClientApp(mods=[hybridflow_mod, *mods])

    @app.train(mods=list(train_mods))
    def train(message, context):
        site, number = (
            context.node_config["partition-id"],
            message.content["config"]["server-round"],
        )
        model = fit(site, from_record(message.content["arrays"]), number)
        metrics = MetricRecord({"num-examples": site + 1})
        content = RecordDict({"arrays": to_record(model), "metrics": metrics})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, _):
        total = sum(a.sum(dtype=float) for a in from_record(message.content["arrays"]).values())
        metrics = MetricRecord({"num-examples": 1, "total": float(total)})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


class Grid(FixedGrid):
    """A site for each of `seconds`. `tamper(site, reply)` sees each reply on its way."""

    def __init__(self, apps, seconds=(1, 1, 1), bytes_per_s=1e12, tamper=lambda *_: None):
        apps = apps if isinstance(apps, list) else [apps] * len(seconds)
        self.hosts = [FixedSite(a, s, bytes_per_s) for a, s in zip(apps, seconds, strict=True)]
        super().__init__(self.hosts)
        self.tamper = tamper
        #: The sites that are not connected.
        self.away = set()
        #: For each message: its site, its type and its arrays' bytes. And all that sites send.
        self.sent, self.received = [], []
        #: The sites that have answered from inside a call.
        self.paused = set()
        for site, host in enumerate(self.hosts):
            host.context.node_config["partition-id"] = site

    def sites(self):
        return {node: site for node, site in super().sites().items() if node - 2 not in self.away}

    def push_messages(self, messages):
        ids = []
        for message in messages:
            site, kind = message.metadata.dst_node_id - 2, message.metadata.message_type
            self.sent.append((site, kind, array_bytes(*message.content.array_records.values())))
            ids += super().push_messages([message])
            end_s, reply = self._replies[ids[-1]]
            if reply.has_content():
                self.received.append((site, reply.content.copy()))
                progress = Progress.pop(reply.content.copy(), SYNC)
                if progress and progress.steps and not progress.ended:
                    self.paused.add(site)
            self._replies[ids[-1]] = end_s + (self.tamper(site, reply) or 0), reply
        return ids

    def restart(self, site):
        self.hosts[site].host.close()
        self.hosts[site].__post_init__()

    def close(self):
        for site in self.hosts:
            site.host.close()


def start(grid, rounds=3, model=None, strategy=None, options=None, **settings):
    """Exact exchanges and plain means, unless told otherwise."""
    settings = {"codec": "none", "options": PLAIN | (options or {})} | settings
    if settings.get("method") == "diloco":
        settings["options"] = options
    return deploy.start(strategy, grid, to_record(model or zeros()), rounds, **settings)


def trained(*arguments, **settings):
    return from_record(start(*arguments, **settings).arrays)


def rows(folder, table="tasks", **wanted):
    with (folder / f"{table}.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def _killed_in_round_3(site, model, number):
    def at_step(step):
        if (site, number, step) == (2, 3, 0):
            os.kill(os.getpid(), signal.SIGKILL)

    return climb(site, model, at_step=at_step)


climbing, descending, mortal = map(make_app, (climb, descend, _killed_in_round_3))
