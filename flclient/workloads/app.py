"""The bundled `ClientApp`, and the wrapper that seeds and paces any app in an experiment."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from flclient.call import current_call
from flclient.workloads.pace import Pace
from flclient.workloads.training import Learner, seeded
from flcommon.records import from_record, to_record

#: A key in `context.state`.
_MOMENTUM = "sgd-momentum"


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
        rng = np.random.default_rng([seed, partition, task])
        batches = (batch for _ in itertools.count() for batch in learner.one_pass(rows, rng))
        momentum = learner.zero_momentum() if config.get("keep-momentum") else None
        kept = context.state.pop(_MOMENTUM, None)
        if momentum is not None and isinstance(kept, ArrayRecord):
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


@contextmanager
def seeded_call(*key: int) -> Iterator[None]:
    """Seed the global generators for one call of an app. Other sites may run while it pauses."""
    with seeded(*key) as aside:
        if call := current_call.get():
            call.around_pause.append(aside)
        yield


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
        with seeded_call(self._seed, partition, task):
            run = partial(self._app, message, context)
            return self.pace.run(run, call_s, self._times.step_s(partition))
