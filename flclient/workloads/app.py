"""The bundled `ClientApp`, and the wrapper that seeds and paces any app in an experiment."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from flclient.call import current_call
from flclient.workloads.pace import Pace
from flclient.workloads.training import Batch, Learner, seeded
from flcommon.records import from_record, to_record

#: Keys in `context.state`.
_MOMENTUM, _POSITION = "sgd-momentum", "data-position"


class StatedTimes(Protocol):
    def compute_s(
        self, partition_id: int, config: Mapping[str, Any], reply: Message | None
    ) -> float: ...
    def step_s(self, partition_id: int) -> float | None: ...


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
    """Runs `app` at one site, with a run config, seeded global generators and its stated times."""

    def __init__(
        self,
        app: ClientApp,
        run_config: Mapping[str, Any],
        seed: int,
        times: StatedTimes,
        paced: bool,
    ) -> None:
        super().__init__()
        self.pace = Pace(sleeps=paced)
        self._app, self._run_config, self._seed, self._times = app, run_config, seed, times

    def __call__(self, message: Message, context: Context) -> Message:
        partition, task = _task_key(message, context)
        context.run_config = {**context.run_config, **self._run_config}
        call_s = partial(self._times.compute_s, partition, task_config(message))
        with seeded(self._seed, partition, task) as aside:
            if call := current_call.get():
                call.around_pause.append(aside)  # Other sites may run in this process meanwhile.
            run = partial(self._app, message, context)
            return self.pace.run(run, call_s, self._times.step_s(partition))
