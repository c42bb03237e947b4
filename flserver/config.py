"""The `training` section of a config."""

from typing import Any

from pydantic import Field, field_validator

from flcommon.codecs import CODECS
from hybridflow_utils.settings import Settings, canonical


class StrategyConfig(Settings):
    """A Flower strategy for stage 1."""

    name: str = Field(description="A class in `flwr.serverapp.strategy`, or an import path.")
    args: dict[str, Any] = Field({}, description="Keyword arguments of that class.")


class TrainingConfig(Settings):
    """How long to train, and how the server treats its clients."""

    rounds: int = Field(40, ge=1, le=100_000, description="Rounds to run at most.")
    target_accuracy: float | None = Field(
        None, gt=0, le=1, description="Stop at this accuracy; null runs all rounds."
    )
    target_window: int = Field(1, ge=1, description="Rounds whose mean must reach the target.")
    max_time_s: float | None = Field(
        None, gt=0, description="Start no round after this much training time."
    )
    codec: str | None = Field(
        None, description="`none`, `int8` or `int4`; null takes the method's."
    )
    strategy: StrategyConfig | None = Field(
        None, description="The Flower strategy that aggregates; null takes the method's."
    )
    options: dict[str, Any] = Field({}, description="Settings of the method.")
    deadline_s: float | None = Field(
        None,
        gt=0,
        description="A round waits this long at most; null waits 4 times the longest expected "
        "task and at least 300 s, or an hour while no task has finished.",
    )
    min_clients: int = Field(1, ge=1, description="Clients to wait for before the first round.")
    client_wait_s: float = Field(
        120, gt=0, description="How long to wait for clients before the run fails."
    )
    max_norm_ratio: float = Field(
        50, gt=1, description="Refuse an update this many times larger than the usual one."
    )
    max_examples_ratio: float = Field(
        1000, gt=1, description="Refuse a sample count this many times the usual one."
    )
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve Prometheus metrics on this loopback port."
    )

    @field_validator("codec")
    @classmethod
    def _known_codec(cls, name: str | None) -> str | None:
        return None if name is None else canonical(name, ["none", *CODECS], "codec")
