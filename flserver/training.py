"""Puts a run together from a user's app, a method and a grid."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from flcommon import memory
from flcommon.arrays import Arrays, size_bytes
from flcommon.codecs import NONE
from flcommon.records import array_bytes, bfloat16_names, from_record, to_bfloat16, to_record
from flserver import methods
from flserver.aggregation.privacy import PrivateStage1, stage1_for
from flserver.aggregation.strategy import build_strategy
from flserver.config import StrategyConfig, TrainingConfig
from flserver.dispatch.channel import Channel
from flserver.errors import RunError
from flserver.grids.base import TimedGrid
from flserver.planning.compression import CodecChoice
from flserver.planning.controller_link import ControllerLink
from flserver.results import prometheus
from flserver.results.recorder import Recorder
from flserver.results.rows import RoundRow
from flserver.results.site_evaluation import SiteEvaluation
from flserver.results.store import RunStore
from flserver.results.summary import Summary
from flserver.round_loop import RoundLoop
from flserver.sync.calls import Calls
from hybridflow_utils.errors import InputError

#: Copies of the model that any run needs beside the first.
MODELS_NEEDED = 5


@dataclass(frozen=True)
class App:
    """The server's side of what is trained. The first five are as in `strategy.start`."""

    initial_arrays: ArrayRecord
    #: None takes that of the config, or else the method's.
    strategy: Strategy | None = None
    train_config: ConfigRecord | None = None
    evaluate_config: ConfigRecord = field(default_factory=ConfigRecord)
    #: On a real network it runs beside the next round, and so does `on_round`.
    evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None
    #: Sites evaluate every so many rounds; 0 is never.
    evaluate_every: int = 0
    on_round: Callable[[RoundRow, ArrayRecord, MetricRecord], None] | None = None
    #: Of the data, where the server knows it. A resume must find the same.
    data_digest: str | None = None
    #: Whether `evaluate_fn` could change the strategy or a config. The next round then waits.
    steers: bool = False


@dataclass(frozen=True)
class TrainingResult:
    """The final model, what summary.json holds, and the rows of rounds.csv."""

    arrays: ArrayRecord
    summary: Summary
    rounds: list[RoundRow]
    #: The strategy's aggregates of the clients' metrics, for each round that this call ran.
    train_metrics: dict[int, MetricRecord]
    evaluate_metrics: dict[int, MetricRecord]


class Training:
    """One run. Making it refuses any bad input, and leaves the store's files as they are.

    With no `controller`, clients are split on their past times. A `seed` makes samples repeat.
    """

    def __init__(
        self,
        grid: TimedGrid,
        app: App,
        method: str,
        config: TrainingConfig,
        controller: ControllerLink | None = None,
        store: RunStore | None = None,
        seed: int | None = None,
    ) -> None:
        kind, options = methods.spec(method), methods.check(method, config)
        if app.strategy and not kind.takes_strategy:
            raise InputError(f"method '{method}' has its own rule and takes no strategy")
        if config.target_accuracy and not (app.evaluate_fn or app.evaluate_every or config.monitor):
            raise InputError("training.target_accuracy needs an evaluation function")
        self._grid, self._app, self._config = grid, app, config
        self._facts = {"method": method, "backend": None, "seed": seed or 0}
        self._bfloat16 = bfloat16_names(app.initial_arrays)
        self._controller = controller or ControllerLink(None, "", grid.now)
        stage1 = self._stage1 = stage1_for(
            _strategy(app, config, kind.strategy),
            bool(app.strategy or config.strategy),
            app.train_config,
        )
        is_coded = {config.codec, config.upload_codec, config.download_codec} - {None, NONE}
        stage1.as_flower = kind.as_flower and not (is_coded or stage1.is_private)
        if stage1.is_private:  # To refuse an update for its size would tell every site of it.
            unbounded = dict.fromkeys(("max_norm_ratio", "max_examples_ratio"), math.inf)
            config = config.model_copy(update=unbounded)
        channel = Channel(grid.charge_codec, self._bfloat16, grid.wire_bytes)
        upload = stage1.codec(config.upload_codec or config.codec, kind.codec)
        download = config.download_codec or stage1.codec(config.codec, kind.codec)
        self._codec = CodecChoice(grid, channel, download, upload)
        evaluate, on_round = app.evaluate_fn, app.on_round
        self._recorder = Recorder(
            config,
            evaluate and (lambda number, model: evaluate(number, self._record(model))),
            on_round and (lambda row, model, metrics: on_round(row, self._record(model), metrics)),
            store,
            inline=grid.virtual or app.steers,
        )
        model, saved = _first_model(app.initial_arrays), None
        identity = {"kind": kind.__name__, "data": app.data_digest, "shapes": _shapes(model)}
        if store:
            store.bfloat16 = self._bfloat16
        if store and store.saved:
            saved, store.saved = store.saved, None
            _require_same_run(saved, identity, store)
            model = saved["model"] if stage1.as_flower else {n: saved["model"][n] for n in model}
        running = kind(model, options, stage1)
        running.averages &= not app.evaluate_every  # A site evaluates the model that it holds.
        calls = self._calls = Calls(grid, running, config, upload)
        self._evaluation = SiteEvaluation(
            calls, stage1, channel, app.evaluate_config, app.evaluate_every
        )
        self._evaluation.holds_up_training |= app.steers
        parts = channel, self._codec, self._controller, self._evaluation, self._recorder
        self._loop = RoundLoop(calls, running, config, *parts, seed)
        self._loop.identity = identity
        if saved:
            self._loop.restore(saved)
        if store and isinstance(stage1, PrivateStage1):
            stage1.save_budget_with(store.keep_budget, store.budget)

    def _record(self, model: Arrays) -> ArrayRecord:
        return to_bfloat16(to_record(model), self._bfloat16)

    def run(
        self, facts: Callable[[], dict[str, Any]] = dict, first_scores: MetricRecord | None = None
    ) -> TrainingResult:
        """Train. What `facts` gives at the end is added to the summary."""
        recorder, loop = self._recorder, self._loop
        trimming = memory.trimming(array_bytes(self._app.initial_arrays))
        try:
            with prometheus.served(self._config.metrics_port), closing(recorder), trimming:
                recorder.begin(first_scores)
                loop.run()
                figures = {
                    "codec": self._calls.rounds.codec or self._codec.used,
                    "clients": len(loop.clients.counts),
                    "stray_replies": self._grid.refused,
                    "controller_faults": self._controller.faults,
                    "rounds_unrouted": self._controller.rounds_unrouted,
                }
                all_facts = self._facts | figures | facts()
                summary = recorder.finish(self._evaluation.bytes_sent, **all_facts)
        except OSError as error:
            message = f"{error}. The finished rounds are kept, and the run can resume"
            raise RunError(message) from error
        train, evaluate = (
            {number: record for number, record in metrics.items() if number <= summary.rounds}
            for metrics in (self._stage1.metrics, self._evaluation.aggregates)
        )
        return TrainingResult(
            self._record(recorder.model), summary, recorder.rounds, train, evaluate
        )


def _strategy(app: App, config: TrainingConfig, default: StrategyConfig) -> Strategy:
    if config.fraction_train is not None:
        if app.strategy or config.strategy:
            raise InputError("training.fraction_train: give it to the strategy that you chose")
        args = default.args | {"fraction_train": config.fraction_train}
        default = StrategyConfig(name=default.name, args=args)
    return app.strategy or build_strategy(config.strategy or default)


def _first_model(record: ArrayRecord) -> Arrays:
    if not isinstance(record, ArrayRecord):
        raise InputError(f"initial_arrays must be an ArrayRecord, not {type(record).__name__}")
    try:
        model = from_record(record)
    except ValueError as error:
        raise InputError(f"initial_arrays: {error}") from error
    if not model:
        raise InputError("initial_arrays is empty; it must hold the model that the sites train")
    if lack := memory.shortage(MODELS_NEEDED * size_bytes(model)):
        raise InputError(f"training this model {lack}")
    return model


def _shapes(model: Arrays) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in model.items()}


def _require_same_run(saved: dict[str, Any], identity: dict[str, Any], store: RunStore) -> None:
    first_shapes = saved.get("shapes") or _shapes(saved["model"])
    if saved["kind"] != identity["kind"] or first_shapes != identity["shapes"]:
        raise InputError(f"the run in {store.path} has another method or model")
    if saved.get("data") not in (None, identity["data"]):
        raise InputError(
            f"the data has changed since the run in {store.path} began, so that run cannot go on; "
            "restore the data, or choose another folder"
        )
