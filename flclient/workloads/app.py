"""The bundled `ClientApp`, and the wrapper that seeds and paces any app in an experiment."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from flclient.workloads.training import Batch, Learner, seeded
from flcommon.records import from_record, to_record

log = logging.getLogger(__name__)

#: Keys in `context.state`.
_MOMENTUM, _POSITION = "sgd-momentum", "data-position"

#: A task's stated compute time, from its partition, config and reply.
StatedTime = Callable[[int, dict[str, Any], Message], float]


def task_config(message: Message) -> dict[str, Any]:
    """The settings that the strategy sent with a task."""
    records = message.content.config_records.items()
    return {
        key: value
        for name, record in records
        if not name.startswith("hybridflow")
        for key, value in record.items()
    }


def _task_key(message: Message, context: Context) -> tuple[int, int]:
    """Partition and task number. A stock server counts only rounds."""
    config = task_config(message)
    task = config.get("task", config.get("server-round", 0))
    return int(context.node_config["partition-id"]), int(task)


def _model(message: Message) -> ArrayRecord:
    return next(iter(message.content.array_records.values()))


def bundled_app(
    learner: Learner, shares: Sequence[NDArray[np.int64]], epochs: int, seed: int
) -> ClientApp:
    """An app whose reply depends on nothing but the message, its context and `seed`."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        partition, task = _task_key(message, context)
        rows, config = shares[partition], task_config(message)
        steps = int(config.get("local-steps", epochs * learner.steps_per_pass(len(rows))))
        if steps < learner.steps_per_pass(len(rows)):
            start = ConfigRecord({"first-task": task, "steps": 0})
            position = context.state.config_records.get(_POSITION, start)
            first_task, done = cast(int, position["first-task"]), cast(int, position["steps"])
            batches = _batches_after(learner, rows, [seed, partition, first_task], done)
            context.state[_POSITION] = ConfigRecord({**position, "steps": done + steps})
        else:
            rng = np.random.default_rng([seed, partition, task])
            batches = (batch for _ in itertools.count() for batch in learner.one_pass(rows, rng))

        momentum = learner.zero_momentum() if "keep-momentum" in config else None
        kept = context.state.pop(_MOMENTUM, None)
        if momentum is not None and config["keep-momentum"] and isinstance(kept, ArrayRecord):
            momentum[:] = from_record(kept)["flat"]
        arrays, loss = learner.train(
            _model(message),
            itertools.islice(batches, steps),
            config.get("proximal-mu", 0),
            momentum,
        )
        if momentum is not None and np.isfinite(momentum).all():  # A NaN would spoil every task.
            context.state[_MOMENTUM] = to_record({"flat": momentum})
        metrics = MetricRecord({"num-examples": len(rows), "steps": steps, "train-loss": loss})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


def _batches_after(
    learner: Learner, rows: NDArray[np.int64], key: list[int], done: int
) -> Iterator[Batch]:
    """The batches after the first `done` of an endless series of passes, which `key` seeds."""
    passes, skipped = divmod(done, learner.steps_per_pass(len(rows)))
    for number in itertools.count(passes):
        yield from learner.one_pass(rows, np.random.default_rng([*key, number]))[skipped:]
        skipped = 0


class ExperimentApp(ClientApp):
    """Runs `app` with a run config and seeded global generators, held to `pace` if given."""

    def __init__(
        self, app: ClientApp, run_config: Mapping[str, Any], seed: int, pace: StatedTime | None
    ) -> None:
        super().__init__()
        self._app = app
        self._run_config = run_config
        self._seed = seed
        self._pace = pace

    def __call__(self, message: Message, context: Context) -> Message:
        started = time.monotonic()
        partition, task = _task_key(message, context)
        context.run_config = {**context.run_config, **self._run_config}
        with seeded(self._seed, partition, task):
            reply = self._app(message, context)
        if self._pace is not None and reply.has_content():
            stated_s = self._pace(partition, task_config(message), reply)
            spent_s = time.monotonic() - started
            if spent_s > stated_s:
                log.warning("Training took %.2f s, over its stated %.2f s", spent_s, stated_s)
            for metrics in reply.content.metric_records.values():
                metrics["overran"] = int(spent_s > stated_s)
            time.sleep(max(0.0, stated_s - spent_s))
        return reply
