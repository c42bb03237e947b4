"""Random stateful Flower apps. A seed picks the arrays, what sites do to them, and the strategy."""

import random
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as stock

from flclient.mod import hybridflow_mod

SITES, ROUNDS = 4, 5
#: Large enough for a codec, and for changes in float32.
SHAPE = 70, 70


@dataclass
class Call:
    """What a site knows in one task."""

    site: int
    round: int
    rate: float
    #: The count of its tasks, evaluations too, and an array of its own that it may change.
    tasks: int
    own: np.ndarray
    data: np.ndarray


def descend(old, call):
    call.own[...] = 0.9 * call.own + old - call.data
    return (old - call.rate * call.own).astype(np.float32)


def control(old, call):
    """As in SCAFFOLD, only the change of the site's own variate is added."""
    change = call.data * call.rate - call.own
    call.own[...] += change
    return old + change


def fade(old, call):
    return (np.minimum(old, 1) * 1e-7 * (2 + np.tanh(call.data))).astype(np.float32)


def grow(old, call):
    return np.append(old, call.site * call.tasks + old.mean())


def thaw(old, call):
    return None if call.round in (2, 3) else call.data + (0 if old is None else old)


FLOATS = np.ones(SHAPE, np.float32)
#: Each kind's first array, if it has one, and its next from the last. None is left out of a reply.
STEADY = {
    "descent": (FLOATS, descend),
    "control": (FLOATS, control),
    "sparse": (FLOATS, lambda old, c: np.where(c.data > 1, c.data * c.tasks, 0)),
    "bn.running_var": (np.ones(3, np.float32), lambda old, c: 0.1 * old + 1e-3 * c.rate),
    "counts": (np.arange(6), lambda old, c: old.astype(int) * 0 + c.site * c.tasks),
    "votes": (np.zeros(SHAPE, bool), lambda old, c: c.data > 0.1 * c.tasks),
    "0": (np.zeros(5), lambda old, c: np.cos(old + c.site)),
    "scalar": (np.array(1.0), lambda old, c: np.array(old * c.rate + c.tasks)),
}
WILD = {
    "moments": (0 * FLOATS, lambda old, c: np.float32(1e11 if c.round > 2 else 1) * c.data**2),
    "fading": (FLOATS, fade),
    "least": (FLOATS * np.finfo(np.float32).max / 2, lambda old, c: np.minimum(old, c.data)),
    "mask": (np.array([0, -np.inf]), lambda old, c: old),
    "widened": (FLOATS.astype(np.float16), lambda old, c: 1e5 + c.data.astype(float)),
    "growing": (np.zeros(1), grow),
    "thawing": (FLOATS, thaw),
    "new": (None, lambda old, c: c.data * c.tasks if c.round > 1 else None),
}
KINDS = STEADY | WILD

app = ClientApp(mods=[hybridflow_mod])


def _count_task(message, context):
    tasks = context.state.setdefault(f"tasks {message.content['config']['run']}", MetricRecord())
    tasks["count"] = tasks.get("count", 0) + 1
    return tasks["count"]


@app.train()
def train(message, context):
    config, site = message.content["config"], context.node_config["partition-id"]
    model, tasks = _arrays(message.content["arrays"]), _count_task(message, context)
    state = context.state.setdefault(f"own {config['run']}", ArrayRecord())
    trained = {}
    for place, name in enumerate(config["kinds"]):
        data = np.random.default_rng([place, site]).standard_normal(SHAPE, np.float32)
        own = state[name].numpy() if name in state else 0 * data
        call = Call(site, config["server-round"], config["rate"], tasks, own, data)
        if (new := KINDS[name][1](model.get(name), call)) is not None:
            trained[name] = new
        state[name] = Array(own)
    metrics = MetricRecord({"num-examples": 7 + 30 * site + tasks, "tasks": tasks})
    records = {"arrays": _record(trained), "metrics": metrics}
    if "further" in config:
        records["further"] = _record({"share": np.array(1 / (site + tasks))})
    return Message(RecordDict(records), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    score = _count_task(message, context) + context.node_config["partition-id"]
    metrics = MetricRecord({"num-examples": 1, "score": score})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _arrays(record):
    return {name: array.numpy() for name, array in record.items()}


def _record(model):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def initial_arrays():
    return _record({"descent": FLOATS})


class Largest(stock.FedAvg):
    """No mean at all. It needs a further record, and sets the rate by the sites' evaluation."""

    rate = 0.5

    def configure_train(self, server_round, arrays, config, grid):
        config["rate"], config["further"] = self.rate, True
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        models = [_arrays(reply.content["arrays"]) for reply in replies]
        share = max(reply.content["further"]["share"].numpy() for reply in replies)
        largest = {n: share * np.max([model[n] for model in models], axis=0) for n in models[0]}
        return _record(largest), None

    def aggregate_evaluate(self, server_round, replies):
        metrics = super().aggregate_evaluate(server_round, replies)
        self.rate = 1 / metrics["score"]
        return metrics


class Resting(stock.FedAvg):
    """In its third round the server works alone."""

    def configure_train(self, server_round, arrays, config, grid):
        self.model = _arrays(arrays)
        tasks = super().configure_train(server_round, arrays, config, grid)
        return tasks if server_round != 3 else []

    def aggregate_train(self, server_round, replies):
        if server_round == 3:
            return _record({name: array / 2 for name, array in self.model.items()}), None
        return super().aggregate_train(server_round, replies)


#: Each strategy, and the arrays that it can take under Flower.
STRATEGIES = [
    (None, KINDS),
    (stock.FedAvg, KINDS),
    (Largest, KINDS),
    (None, KINDS),
    (lambda **options: stock.FedAvgM(server_momentum=0.9, **options), STEADY.keys() - {"votes"}),
    (lambda **options: stock.FedProx(proximal_mu=0.1, **options), KINDS),
    (stock.FedAdam, STEADY),
    (Resting, KINDS),
    (stock.FedMedian, KINDS.keys() - {"scalar"}),
]


def run(seed, grid, start=None, sampled=True):
    """Train a seed's app with `start(strategy, ...)`, or else with Flower's own loop."""
    pick = random.Random(seed)
    make, allowed = STRATEGIES[seed % len(STRATEGIES)]
    kinds = ["descent", *pick.sample(sorted(set(allowed) - {"descent"}), 4)]
    first = _record({name: KINDS[name][0] for name in kinds if KINDS[name][0] is not None})
    share = pick.choice([1, 1, 0.75]) if make and sampled else 1
    options = {"fraction_train": share, "fraction_evaluate": share, "min_available_nodes": SITES}
    strategy = make and make(**options)
    config = ConfigRecord({"kinds": kinds, "rate": 0.3, "run": seed})

    def steer(number, arrays):
        config["rate"] /= 1 + abs(float(arrays["descent"].numpy().mean()))

    settings = {"train_config": config, "evaluate_config": ConfigRecord({"run": seed})}
    settings["evaluate_fn"] = pick.choice([steer, None])
    before = random.getstate()
    random.seed(seed)
    try:
        if start:
            return start(strategy, grid, first, ROUNDS, min_clients=SITES, **settings)
        return (strategy or stock.FedAvg(**options)).start(grid, first, ROUNDS, **settings)
    finally:
        random.setstate(before)
