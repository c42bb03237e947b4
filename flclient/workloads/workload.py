"""What an experiment trains: a first model, a `ClientApp`, an evaluation and their stated costs."""

import functools
import hashlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, UserConfig
from flwr.clientapp import ClientApp
from threadpoolctl import threadpool_limits

from flclient.workloads.app import ExperimentApp, bundled_app
from flclient.workloads.config import ClientConfig, DataConfig, ModelConfig
from flclient.workloads.data import ImageSet, load
from flclient.workloads.models import MODELS
from flclient.workloads.splits import split
from flclient.workloads.training import Learner, choose_device, seeded
from flcommon import memory
from flcommon.codecs import ALLOWED_KEY
from flcommon.records import array_bytes
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import resolve

SECONDS_PER_SAMPLE = 0.005
#: Copies of the model that any run holds besides one for each client: the first model, the
#: server's, the one under evaluation, and the weights, gradients and momentum in training.
MODEL_COPIES = 6


class Workload:
    """Loads and splits the data once, so that processes forked afterwards share it.

    With `client.app` set it loads none, and takes app, model and evaluation from the user's code.
    """

    def __init__(
        self, data: DataConfig, model: ModelConfig, client: ClientConfig, clients: int, seed: int
    ) -> None:
        # Sums then have one order on any machine size, and no thread pool is lost in a fork.
        torch.set_num_threads(1)
        threadpool_limits(1, "blas")  # Its idle threads would also spin on other runs' cores.
        self.config = client
        self.clients = clients
        #: The import paths of the user's codecs, which the clients are to accept.
        self.own_codecs: Sequence[str] = ()
        self._seed = seed
        self.device = choose_device(client.device)
        slow = np.random.default_rng(seed).permutation(clients)[
            : round(client.slow_share * clients)
        ]
        #: The partitions that compute `client.slow_factor` times slower.
        self.slow = frozenset(slow.tolist())
        with seeded(seed):
            if client.app is None:
                self._use_bundled(data, model)
            else:
                self._use_own(client.app, str(client.initial_arrays), client.evaluate)
        #: The real size of the model's arrays.
        self.model_bytes = array_bytes(self._arrays)
        #: Bytes on the wire for each byte of arrays.
        self.wire_scale = (model.wire_bytes or self.model_bytes) / self.model_bytes

    def _use_bundled(self, data: DataConfig, model: ModelConfig) -> None:
        images = self._images = load(data)
        self._split_column = data.partitioner.args.get("partition_by")
        network = _build(model, images, self.clients)
        self._learner = Learner(network, images, self.config)
        self._shares = split(images, data, self.clients, self._seed)
        self._arrays = ArrayRecord(network.state_dict())
        self._app = bundled_app(self._learner, self._shares, self.config.epochs, self._seed)

    def _use_own(self, app: str, initial_arrays: str, evaluate: str | None) -> None:
        self._app = resolve(app, {}, "client.app")
        if not isinstance(self._app, ClientApp):
            raise InputError(f"client.app: '{app}' is not a ClientApp")
        self._arrays = _function(initial_arrays, "client.initial_arrays")()
        if not isinstance(self._arrays, ArrayRecord) or not array_bytes(self._arrays):
            raise InputError(
                f"client.initial_arrays: '{initial_arrays}' must return a model as an ArrayRecord"
            )
        self._own_evaluate = _function(evaluate, "client.evaluate") if evaluate else None

    @functools.cached_property
    def data_digest(self) -> str | None:
        """A hex digest of the images and labels in use, for any seed; None for a user's own app."""
        if self.config.app is not None:
            return None
        images, digest = self._images, hashlib.sha256()
        for part in (images.train, images.test):
            digest.update(repr(part.pixels.shape).encode())
            digest.update(np.ascontiguousarray(part.pixels).data)
            digest.update(part.labels.astype("<i8").data)
        if self._split_column in images.columns.column_names:
            digest.update(repr(images.columns[self._split_column].to_pylist()).encode())
        return digest.hexdigest()

    def initial_arrays(self) -> ArrayRecord:
        return self._arrays.copy()

    def evaluate(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        """Accuracy and loss on the server's test set; None for an app that brings no evaluation."""
        if self.config.app is None:
            return self._learner.evaluate(arrays)
        return self._own_evaluate(server_round, arrays) if self._own_evaluate else None

    def node_config(self, partition: int) -> UserConfig:
        """What a client finds in `context.node_config`."""
        allowed = {ALLOWED_KEY: ",".join(self.own_codecs)} if self.own_codecs else {}
        return {"partition-id": partition, "num-partitions": self.clients, **allowed}

    def client_app(self, paced: bool) -> ExperimentApp:
        """The app for one client. If `paced`, no task returns before its stated compute time."""
        return ExperimentApp(self._app, self.config.run_config, self._seed, self, paced)

    @property
    def timed_by_reply(self) -> bool:
        """Whether a task's time shows only when it has run: by its samples, or its steps."""
        by_samples = self.config.app is not None and self.config.compute_s is None
        return by_samples or self.config.step_s is not None

    def step_s(self, partition_id: int) -> float | None:
        """The stated time of a declared loop's step, if there is one."""
        return self.config.step_s and self.config.step_s * self._slowness(partition_id)

    def _slowness(self, partition_id: int) -> float:
        return self.config.slow_factor if partition_id in self.slow else 1

    def compute_s(
        self, partition_id: int, config: Mapping[str, Any], reply: Message | None = None
    ) -> float:
        """The stated time of a task with this config on this partition."""
        if self.config.app is None:
            examples = len(self._shares[partition_id])
            steps = self._learner.steps_per_pass(examples)
            passes = config.get("local-steps", self.config.epochs * steps) / steps
        else:
            examples, passes = _examples(reply), 1
        pass_s = self.config.compute_s
        if pass_s is None:
            pass_s = SECONDS_PER_SAMPLE * examples
        elif isinstance(pass_s, list):
            pass_s = pass_s[partition_id % len(pass_s)]
        return passes * pass_s * self._slowness(partition_id)


def _examples(reply: Message | None) -> int:
    """The sample count in a reply, or 0 for one that the server is going to refuse."""
    records = reply.content.metric_records.values() if reply and reply.has_content() else []
    count = next((record["num-examples"] for record in records if "num-examples" in record), 0)
    return int(count) if isinstance(count, int | float) and 0 < count < math.inf else 0


def _function(path: str, key: str) -> Any:
    function = resolve(path, {}, key)
    if not callable(function):
        raise InputError(f"{key}: '{path}' is not a function")
    return function


def _build(config: ModelConfig, images: ImageSet, clients: int) -> torch.nn.Module:
    rows, columns, channels = images.train.pixels.shape[1:]
    offered = {"shape": (channels, rows, columns), "classes": images.classes}
    factory = resolve(config.name, MODELS, "model")
    try:
        accepted = inspect.signature(factory).parameters
        args: dict[str, Any] = {key: value for key, value in offered.items() if key in accepted}
        if config.width is not None:
            args["width"] = config.width
            if config.name in MODELS:  # A user's own function may need real tensors.
                with torch.device("meta"):  # Shapes alone: nothing is allocated.
                    _check_memory(factory(**args), f"model.width: {config.width}", clients)
        model = factory(**args)
        if not isinstance(model, torch.nn.Module):
            raise TypeError("it does not return a torch.nn.Module")
        _check_memory(model, f"model.name: '{config.name}'", clients)
        with torch.no_grad():
            scores = model.eval()(torch.zeros(2, rows, columns, channels).permute(0, 3, 1, 2))
    except (TypeError, RuntimeError) as error:
        raise InputError(f"model.name: '{config.name}' fails with {offered}: {error}") from error
    if scores.ndim != 2 or scores.shape[1] < images.classes:
        raise InputError(f"model.name: '{config.name}' must score {images.classes} classes")
    return model


def _check_memory(model: torch.nn.Module, setting: str, clients: int) -> None:
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    if shortage := memory.shortage(size * (MODEL_COPIES + clients)):
        raise InputError(
            f"{setting} gives a model of {size / 1e6:,.0f} MB; "
            f"a run with {clients} clients {shortage}"
        )
