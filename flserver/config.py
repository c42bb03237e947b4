"""The `training` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from flcommon.codecs import AUTO, CODECS, NONE
from hybridflow_utils.settings import Settings, canonical

#: The default deadline: a multiple of the longest task, and at least Flower's own timeout.
DEADLINE_FACTOR, LEAST_DEADLINE_S = 4.0, 3600.0


class StrategyConfig(Settings):
    """A Flower strategy for stage 1."""

    name: str = Field(description="A class in `flwr.serverapp.strategy`, or an import path.")
    args: dict[str, Any] = Field({}, description="Keyword arguments of that class.")


class TrainingConfig(Settings):
    """How long to train, and how the server treats its clients."""

    rounds: int = Field(40, ge=1, le=100_000, description="Rounds to run at most.")
    target_accuracy: float | None = Field(
        None,
        description="Stop when the monitored metric reaches this; null runs all rounds.",
    )
    monitor: str | None = Field(
        None,
        min_length=1,
        description="The metric that the target, `patience` and the best model go by: `NAME`, or "
        "`SOURCE/NAME` as in metrics.csv. Null takes an accuracy, or else a loss.",
    )
    monitor_goal: Literal["max", "min"] | None = Field(
        None,
        description="Null is `min` for a name such as `loss`, `error` or `mse`, or else `max`.",
    )
    patience: int | None = Field(
        None, ge=1, description="Stop after this many evaluations with no new best."
    )
    target_window: int = Field(1, ge=1, description="Rounds whose mean must reach the target.")
    max_time_s: float | None = Field(
        None, gt=0, description="Start no round after this much training time."
    )
    codec: str | None = Field(
        None,
        description="`auto`, `none`, `int8`, `int4` or an import path; null takes the method's.",
    )
    download_codec: str | None = Field(
        None, description="The same, for downloads alone; null takes `codec`."
    )
    upload_codec: str | None = Field(
        None, description="The same, for uploads alone; null takes `codec`."
    )
    strategy: StrategyConfig | None = Field(
        None, description="The Flower strategy that aggregates; null takes the method's."
    )
    fraction_train: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The share of the clients that the method's own strategy samples for a round; "
        "null takes all.",
    )
    options: dict[str, Any] = Field({}, description="Settings of the method.")
    deadline_s: float | None = Field(
        None,
        gt=0,
        description="A round waits this long at most; null waits 4 times the longest expected "
        "task, and at least an hour, as Flower does.",
    )
    min_clients: int = Field(1, ge=1, description="Clients to wait for before the first round.")
    client_wait_s: float = Field(
        120, gt=0, description="How long to wait for clients before the run fails."
    )
    max_norm_ratio: float = Field(
        300, gt=1, description="Refuse an update this many times larger than the usual one."
    )
    max_examples_ratio: float = Field(
        100_000, gt=1, description="Refuse a sample count this many times the usual one."
    )
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve Prometheus metrics on this loopback port."
    )

    @field_validator("codec", "download_codec", "upload_codec")
    @classmethod
    def _known_codec(cls, name: str | None) -> str | None:
        return None if name is None else canonical(name, [AUTO, NONE, *CODECS], "codec")

    @model_validator(mode="after")
    def _accuracy_is_a_share(self) -> Self:
        target = self.target_accuracy
        if self.monitor is None and target is not None and not 0 < target <= 1:
            raise ValueError(
                f"target_accuracy must be over 0 and at most 1, not {target:g}, unless monitor "
                "names the metric"
            )
        return self

    def own_codecs(self) -> list[str]:
        """The import paths of the user's codecs."""
        names = self.codec, self.download_codec, self.upload_codec
        return sorted({name for name in names if name and ":" in name})
