"""Training on a grid: the library's entry point."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from flcommon.arrays import MAX_MODEL_BYTES, misfit, size_bytes
from flcommon.records import from_record, to_record
from flserver import methods
from flserver.aggregation.strategy import Stage1, build_strategy
from flserver.config import TrainingConfig
from flserver.dispatch.channel import Channel, CodedChannel
from flserver.errors import RunError
from flserver.grids.base import TimedGrid
from flserver.results import prometheus
from flserver.results.layout import locked
from flserver.results.recorder import Evaluate, Recorder
from flserver.results.rows import RoundRow
from flserver.results.store import RunFolder
from flserver.round_loop import RoundLoop
from hybridflow_utils.errors import InputError
from sdn_protocol.client import Controller


@dataclass(frozen=True)
class TrainingResult:
    """The final model, what summary.json holds, and the rows of rounds.csv."""

    arrays: ArrayRecord
    summary: dict[str, Any]
    rounds: list[RoundRow]
    #: The strategy's aggregate of the clients' metrics, for each round that this call ran.
    train_metrics: dict[int, MetricRecord]


def train(
    grid: TimedGrid,
    arrays: ArrayRecord,
    *,
    method: str = "tuned",
    config: TrainingConfig | None = None,
    evaluate: Evaluate | None = None,
    strategy: Strategy | None = None,
    train_config: ConfigRecord | None = None,
    controller: Controller | None = None,
    server_address: str = "",
    out: Path | None = None,
    resume: bool = False,
    lock: bool = True,
    seed: int = 0,
    facts: Callable[[], dict[str, Any]] = dict,
    on_begin: Callable[[], None] = lambda: None,
    on_round: Callable[[RoundRow], None] | None = None,
) -> TrainingResult:
    """Train `arrays` with the clients of `grid`.

    `evaluate` gives "accuracy" and "loss" for a round's model; on a real network it runs beside
    the next round. `strategy` replaces the one of the config or method. With no `controller`,
    clients are split on their past times. `out` is the run folder, and `facts` adds to its summary.
    A caller that has locked `out` passes `lock=False`. `on_begin` is called once no input can be
    refused any more; until then the folder's files are untouched.
    """
    config = config or TrainingConfig()
    kind, options = methods.spec(method), methods.check(method, config)
    if strategy and not kind.takes_strategy:
        raise InputError(f"method '{method}' has its own rule and takes no strategy")
    if config.target_accuracy and not evaluate:
        raise InputError("training.target_accuracy needs an evaluation function")
    if controller and not server_address:
        raise InputError("the controller needs the server's address")
    stage1 = Stage1(
        strategy or build_strategy(config.strategy or kind.strategy),
        chosen_by_user=bool(strategy or config.strategy),
    )
    privacy = stage1.privacy
    codec = privacy.codec(config.codec, kind.codec) if privacy else config.codec or kind.codec
    model = from_record(arrays)
    if not 0 < size_bytes(model) <= MAX_MODEL_BYTES:
        raise InputError(f"the model has {size_bytes(model):,} bytes; 1 to {MAX_MODEL_BYTES:,} fit")
    with locked(out) if out and lock else nullcontext():
        folder = RunFolder(out, resume) if out else None
        if saved := folder and folder.saved:
            if saved["kind"] != kind.__name__ or misfit(saved["model"], model):
                raise InputError(f"the run in {out} has another method or model")
            model = saved["model"]

        channel = Channel() if codec == "none" else CodedChannel(codec, grid.charge_codec)
        recorder = Recorder(model, config, evaluate, folder, on_round, inline=grid.virtual)
        loop = RoundLoop(
            grid,
            kind(model, options, stage1),
            channel,
            recorder,
            config,
            train_config or ConfigRecord(),
            controller,
            server_address,
            seed,
        )
        if saved:
            loop.restore(saved)
        try:
            with prometheus.served(config.metrics_port), closing(recorder):
                recorder.begin()
                on_begin()
                loop.run()
                about = {"method": method, "backend": None, "seed": seed, "codec": codec}
                counts = {"clients": loop.clients_seen, "stray_replies": grid.refused}
                summary = recorder.finish(about | counts | facts())
        except OSError as error:
            message = f"{error}. The finished rounds are kept, and the run can resume"
            raise RunError(message) from error
    reported = {n: record for n, record in stage1.metrics.items() if n <= summary["rounds"]}
    return TrainingResult(to_record(recorder.model), summary, recorder.rounds, reported)
