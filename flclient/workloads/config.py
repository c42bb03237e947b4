"""The `data`, `model` and `client` sections of a config."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    StringConstraints,
    TypeAdapter,
    field_validator,
    model_validator,
)

from flclient.workloads.models import MODELS
from hybridflow_utils.settings import Settings, canonical

ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


class PartitionerConfig(Settings):
    """How the training set is split over the clients."""

    name: str = Field(
        "pathological",
        description="A class in `flwr_datasets.partitioner`, with or without `Partitioner` at its "
        "end, or an import path.",
    )
    args: dict[str, Any] = Field({}, description="Keyword arguments of that class.")


class DataConfig(Settings):
    """A labelled image set and its split."""

    name: str = Field(
        "digits", min_length=1, description="`digits`, `cifar10` or a Hugging Face image set."
    )
    path: Path | None = Field(
        None,
        description="A folder with train.parquet and test.parquet, or with images in train/CLASS/ "
        "and test/CLASS/. It is read in place of `name`.",
    )
    image_column: str | None = Field(None, description="Null takes the one column of images.")
    label_column: str | None = Field(
        None, description="Null takes `label`, or else the one column that can hold labels."
    )
    train_samples: int | None = Field(
        None, ge=1, description="Train on this many images in all; null takes every one."
    )
    test_samples: int | None = Field(
        None, ge=1, description="Evaluate on this many images; null takes every one."
    )
    image_size: int | None = Field(
        None, ge=4, le=1024, description="Scale images to this many pixels a side."
    )
    partitioner: PartitionerConfig = Field(
        PartitionerConfig(), description="A flwr-datasets partitioner."
    )
    classes_per_client: int | None = Field(
        None, ge=1, description="For the `pathological` partitioner; null takes 7 in 10."
    )


class ModelConfig(Settings):
    """The model, and its size on the wire."""

    name: str = Field(
        "mlp", description="`mlp`, `cnn`, `cnn-bn`, `mobilenet-v3-large` or an import path."
    )
    width: int | None = Field(
        None, ge=1, le=10**9, description="Units in the last hidden layer; null is the model's."
    )
    wire_bytes: int | None = Field(
        None,
        ge=1,
        le=280_000_000_000,
        description="Bytes that the float32 model takes on the wire; null is its real size.",
    )

    @field_validator("name")
    @classmethod
    def _known_model(cls, name: str) -> str:
        return canonical(name, MODELS, "model")


class ClientConfig(Settings):
    """Local training and the time that it takes, or a Flower app of the user's own."""

    learning_rate: float = Field(0.01, gt=0, description="Of local SGD.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Of local SGD.")
    weight_decay: float = Field(1e-5, ge=0, description="Of local SGD.")
    batch_size: int = Field(32, ge=1, description="Images in a step.")
    epochs: int = Field(1, ge=1, le=1000, description="Passes over its data in a client's task.")
    crop_padding: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Random crops shift an image by up to this many pixels; null takes an eighth "
        "of its side, or 0 under 16 pixels.",
    )
    compute_s: NonNegativeFloat | list[NonNegativeFloat] | None = Field(
        None,
        description="Stated time of one pass over a client's data: one number, or a list that the "
        "clients go round. Null is 5 ms a sample in the simulator, and the real time on Mininet.",
    )
    step_s: float | None = Field(
        None,
        ge=0,
        description="Stated time of one step of a declared loop, in place of `compute_s`.",
    )
    slow_share: float = Field(0, ge=0, le=1, description="The share of clients that are slower.")
    slow_factor: float = Field(3, ge=1, description="How many times slower they compute.")
    codec_mb_per_s: float = Field(
        300, gt=0, description="Simulated speed of encoding or decoding, in MB of float32 model."
    )
    merge_mb_per_s: float = Field(
        1000, gt=0, description="Simulated speed at which the server checks and adds up updates."
    )
    exchange_mb_per_s: float = Field(
        1300, gt=0, description="Simulated speed of one core in a declared loop's exchanges."
    )
    cores: int = Field(
        16, ge=1, description="Cores that each simulated site, and the server, has for those."
    )
    workers: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Processes that train simulated clients; null is all cores.",
    )
    device: Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True)] | None = Field(
        None,
        description="Where the bundled models train and are evaluated: `cpu`, `cuda`, `cuda:1` or "
        "another PyTorch device. Null takes a CUDA GPU if there is one.",
    )
    app: ImportPath | None = Field(None, description="Import path of your own `ClientApp`.")
    initial_arrays: ImportPath | None = Field(
        None, description="With `app`: import path of a function that returns an `ArrayRecord`."
    )
    evaluate: ImportPath | None = Field(
        None,
        description="With `app`: import path of a function from round and `ArrayRecord` to a "
        "`MetricRecord` with `accuracy` and `loss`.",
    )
    run_config: dict[str, bool | int | float | str] = Field(
        {}, description="What your app finds in `context.run_config`."
    )

    @field_validator("compute_s", mode="before")
    @classmethod
    def _number_or_list(cls, given: Any) -> Any:
        """Check only the form that was given: a union would report a mistake once for each."""
        if given == []:
            raise ValueError("the list is empty")
        form: Any = list[NonNegativeFloat] if isinstance(given, list) else NonNegativeFloat | None
        return TypeAdapter(form, config={"allow_inf_nan": False}).validate_python(given)

    @model_validator(mode="after")
    def _own_app_is_whole(self) -> Self:
        if (self.app is None) != (self.initial_arrays is None):
            raise ValueError("app and initial_arrays go together: set both or neither")
        if self.evaluate is not None and self.app is None:
            raise ValueError("evaluate belongs to an app of your own: set app too")
        return self
