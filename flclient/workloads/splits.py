"""Splitting a training set over clients with flwr-datasets' partitioners."""

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flclient.workloads.config import DataConfig
from flclient.workloads.data import ImageSet
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

_ROW = "hybridflow-row"


def split(data: ImageSet, config: DataConfig, clients: int, seed: int) -> list[NDArray[np.int64]]:
    """Return the rows of the training set that each client holds."""
    from datasets import Dataset

    class Rows(Dataset):
        def select(self, *args: Any, **settings: Any) -> Dataset:
            """Nothing is cached here, so skip the fingerprint, which pickles every index."""
            return super().select(*args, **settings | {"new_fingerprint": "unused"})

    kind = _partitioner_class(config.partitioner.name)
    accepted = inspect.signature(kind).parameters
    known = {
        "num_partitions": clients,
        "partition_by": data.label_column,
        "seed": seed,
        "num_classes_per_partition": config.classes_per_client or round(0.7 * data.classes),
        "class_assignment_mode": "first-deterministic",  # So that no class is left out by chance.
    }
    if config.classes_per_client and "num_classes_per_partition" not in accepted:
        raise InputError(f"data.classes_per_client: {kind.__name__} has no such setting")
    args = {key: value for key, value in known.items() if key in accepted} | config.partitioner.args
    if "distribution_array" in args:  # A config can only hold it as a list.
        args["distribution_array"] = np.array(args["distribution_array"])
    problem = f"data.partitioner: {kind.__name__} on {len(data.columns)} images, {clients} clients"
    if clients > len(data.columns):
        raise InputError(f"{problem}: there are more clients than images")
    try:
        partitioner = kind(**args)
        partitioner.dataset = Rows(data.columns.append_column(_ROW, [range(len(data.columns))]))
        parts = [partitioner.load_partition(i) for i in range(partitioner.num_partitions)]
        shares = [part.with_format("arrow")[:][_ROW].to_numpy() for part in parts]
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise InputError(f"{problem}: {error}") from error
    if len(shares) != clients:
        raise InputError(f"{problem}: it makes {len(shares)} partitions, not one for each client")
    if not all(len(share) for share in shares):
        raise InputError(f"{problem}: it leaves a client with no images")
    return shares


def _partitioner_class(name: str) -> Any:
    from flwr_datasets import partitioner

    # The vertical ones split columns, not images.
    table = {
        short: f"flwr_datasets.partitioner:{full}"
        for full in partitioner.__all__
        if (short := full.removesuffix("Partitioner")) and not full.startswith("Vertical")
    }
    if ":" not in name:
        name = name.lower().replace("-", "").replace("_", "").removesuffix("partitioner")
    return resolve(name, table, "data.partitioner")
