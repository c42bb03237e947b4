"""A grid whose clients take stated times and move a small model toward a goal of their own."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict

from flclient.codec_mod import codec_mod
from flcommon import flower_internals
from flcommon.records import from_record, to_record
from flserver.config import TrainingConfig
from flserver.grids.base import Site, TimedGrid, Timing
from flserver.planning.controller_link import ControllerLink
from flserver.results.layout import locked
from flserver.results.store import RunStore
from flserver.training import App, Training
from hybridflow_utils.errors import InputError


def first_model():
    return {
        "w": np.zeros((20, 40), np.float32),
        "bn.running_var": np.ones(3, np.float32),
        "bn.num_batches_tracked": np.array(0),
    }


def fresh_context():
    return Context(0, 0, {}, RecordDict(), {})


@dataclass
class Client:
    seconds: float = 1.0
    goal: float = 1.0
    examples: float = 10
    #: Called with the task's number, the trained model and the metrics, to spoil them.
    tamper: object = None
    present: bool = True
    context: Context = field(default_factory=fresh_context)
    #: The models that it was asked to train.
    seen: list = field(default_factory=list)

    def train(self, message, context):
        model, config = from_record(message.content["arrays"]), message.content["config"]
        self.seen.append(model)
        goal = self.goal * np.linspace(0.5, 1.5, 800, dtype=np.float32).reshape(20, 40)
        trained = model | {"w": model["w"] + 0.5 * (goal - model["w"])}
        if "bn.running_var" in model:
            trained["bn.running_var"] = model["bn.running_var"] * 0.1
            trained["bn.num_batches_tracked"] = model["bn.num_batches_tracked"] + 2**40
        metrics = {"num-examples": self.examples, "steps": config.get("local-steps", 10)}
        if self.tamper:
            self.tamper(config["task"], trained, metrics)
        content = RecordDict({"arrays": to_record(trained), "metrics": MetricRecord(metrics)})
        return Message(content, reply_to=message)


class ScriptedGrid(TimedGrid):
    virtual = True

    def __init__(self, copies=1, **clients):
        flower_internals.claim_identity()
        self.clients = dict(enumerate(clients.items(), start=2))
        self._copies, self._now, self._open, self._times = copies, 0.0, {}, {}
        self._ids = map(str, itertools.count())

    def now(self):
        return self._now

    def wait(self, timeout_s):
        ends = [end for end, _ in self._open.values()]
        self._now = max(self._now, min([self._now + timeout_s, *ends]))

    def sites(self):
        return {n: Site(name, f"10.0.0.{n}") for n, (name, c) in self.clients.items() if c.present}

    def push_messages(self, messages):
        ids = []
        for message in messages:
            node = message.metadata.dst_node_id
            assert all(reply.metadata.src_node_id != node for _, reply in self._open.values())
            client = self.clients[node][1]
            ids.append(flower_internals.stamp(message, next(self._ids)))
            seconds = client.seconds * message.content["config"].get("local-steps", 10) / 10
            try:
                own = flower_internals.with_content(message, message.content.copy())
                reply = codec_mod(own, client.context, client.train)
            except InputError as error:
                reply = flower_internals.failed_reply(message, str(error))
            except ConnectionError:
                reply = flower_internals.lost_reply(message, "the client is gone")
            self._open[ids[-1]] = self._now + seconds, reply
            self._times[ids[-1]] = Timing(seconds / 4, seconds / 2, seconds / 4)
        return ids

    def pull_messages(self, message_ids):
        done = [key for key in message_ids if self._open[key][0] <= self._now]
        return [self._open.pop(key)[1] for key in done] * self._copies

    def timing(self, message_id):
        return self._times.pop(message_id)

    def abandon(self, message_id):
        del self._open[message_id]


def evaluate(_, record):
    error = abs(1 - float(from_record(record)["w"].mean()))
    return MetricRecord({"accuracy": max(0.0, 1 - error), "loss": error})


def train(grid, app, method, config, out=None, resume=False, controller=None, server_address=""):
    with locked(out) if out else nullcontext():
        link = ControllerLink(controller, server_address, grid.now)
        store = RunStore(out, resume) if out else None
        return Training(grid, app, method, config, link, store, seed=0).run()


def run(grid, method="hybridflow", evaluate=evaluate, on_round=None, **settings):
    """Train on `grid`. Keys of the `training` section go there, and the rest to `train`."""
    config = {key: settings.pop(key) for key in TrainingConfig.model_fields if key in settings}
    on_row = on_round and (lambda row, *_: on_round(row))
    app = App(to_record(first_model()), evaluate_fn=evaluate, on_round=on_row)
    return train(grid, app, method, TrainingConfig(**config), **settings)


def train_with(strategy, grid, model, method="tuned", out=None, resume=False, **training):
    """Train a model of the test's own with a strategy object, as an operator's app does."""
    app = App(to_record(model), strategy)
    return train(grid, app, method, TrainingConfig(**training), out, resume)
