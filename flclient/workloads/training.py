"""Local SGD and evaluation in PyTorch, on images that are already in memory."""

import contextlib
import copy
import functools
import os
import random
import threading
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.sgd import sgd

from flclient.workloads.config import ClientConfig
from flclient.workloads.data import ImageSet
from flcommon.records import from_record
from hybridflow_utils.errors import InputError

EVALUATION_BATCH = 200

# Users' apps often call `torch.cuda.is_available` on import, before the clients are forked. By
# default that starts CUDA, which a forked process then cannot use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

#: Three rows: each image's number in the training set, and the top and left edge of its crop.
Batch = NDArray[np.int64]


def choose_device(name: str | None) -> torch.device:
    """The device of that name, or else a CUDA GPU if there is one. It does not start CUDA."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.device_count() else "cpu"))
        count = torch.get_device_module(device).device_count()
    except RuntimeError as error:
        raise InputError(f"client.device: '{name}' is not a device such as cpu or cuda") from error
    if (device.index or 0) >= count:
        raise InputError(f"client.device: there is no '{name}'; PyTorch finds {count} of that type")
    torch.backends.cudnn.deterministic = True
    return device


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch from `key`, and restore them after."""
    seed = random.Random(repr(key)).getrandbits(32)
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    if torch.accelerator.current_accelerator():  # What this build supports; nothing is started.
        torch.manual_seed(seed)  # A GPU that is not in use yet gets the seed when it starts.
    else:
        torch.default_generator.manual_seed(seed)  # Much quicker.
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


class _ModelCopy:
    """One copy of a model, made on first use, into which each caller in turn loads its arrays."""

    def __init__(self, template: nn.Module, device: torch.device, training: bool) -> None:
        self._template = template
        self._device = device
        self._training = training
        self._lock = threading.Lock()

    @functools.cached_property
    def _model(self) -> nn.Module:
        return copy.deepcopy(self._template).to(self._device).train(self._training)

    @contextlib.contextmanager
    def holding(self, arrays: ArrayRecord) -> Iterator[nn.Module]:
        with self._lock:
            model = from_record(arrays)
            self._model.load_state_dict({name: torch.tensor(model[name]) for name in model})
            yield self._model


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class Learner:
    """Trains and evaluates one kind of model on one image set. No call depends on an earlier."""

    def __init__(self, model: nn.Module, data: ImageSet, config: ClientConfig) -> None:
        self._data = data
        self._config = config
        self._device = choose_device(config.device)
        self._for_training = _ModelCopy(model, self._device, training=True)
        self._for_evaluation = _ModelCopy(model, self._device, training=False)
        self._weight_count = sum(weight.numel() for weight in _trainable(model))
        pixels = data.train.pixels
        self._mean = float(pixels[:1000].mean())
        self._spread = float(pixels[:1000].std()) or 1.0
        side = min(pixels.shape[1:3])
        margin = config.crop_padding
        if margin is None:
            margin = side // 8 if side >= 16 else 0
        padded = np.pad(pixels, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "reflect")
        # A view of every crop, by image, top edge and left edge: one index cuts a whole batch.
        self._crops = sliding_window_view(padded, pixels.shape[1:], (1, 2, 3))[:, :, :, 0]

    def train(
        self,
        arrays: ArrayRecord,
        batches: Iterable[Batch],
        proximal_mu: float = 0,
        momentum: NDArray[np.float32] | None = None,
    ) -> tuple[ArrayRecord, float]:
        """Take a step of SGD on each batch; return the result and its mean training loss.

        `momentum`, from `zero_momentum`, is SGD's state. It is updated in place.
        """
        with self._for_training.holding(arrays) as model:
            weights = _trainable(model)
            anchors = [weight.detach().clone() for weight in weights] if proximal_mu else []
            velocities = [torch.zeros_like(weight) for weight in weights]
            sizes = [weight.numel() for weight in weights]
            kept = () if momentum is None else torch.from_numpy(momentum).split(sizes)
            for velocity, part in zip(velocities, kept, strict=False):
                velocity.copy_(part.view_as(velocity))
            losses = []
            for rows, tops, lefts in batches:
                labels = torch.from_numpy(self._data.train.labels[rows]).to(self._device)
                loss = cross_entropy(model(self._inputs(self._crops[rows, tops, lefts])), labels)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                self._step(weights, list(gradients), velocities, anchors, proximal_mu)
                losses.append(loss.detach())
            for velocity, part in zip(velocities, kept, strict=False):
                part.copy_(velocity.flatten())
            return ArrayRecord(model.state_dict()), float(torch.stack(losses).mean())

    def zero_momentum(self) -> NDArray[np.float32]:
        """The state of SGD before its first step, as one flat array."""
        return np.zeros(self._weight_count, np.float32)

    @torch.no_grad()
    def evaluate(self, arrays: ArrayRecord) -> MetricRecord:
        """Accuracy and mean loss on the test set."""
        test = self._data.test
        with self._for_evaluation.holding(arrays) as model:
            starts = range(0, len(test.labels), EVALUATION_BATCH)
            batches = (self._inputs(test.pixels[i : i + EVALUATION_BATCH]) for i in starts)
            scores = torch.cat([model(batch) for batch in batches]).cpu()
        labels = torch.from_numpy(test.labels)
        accuracy = int((scores.argmax(1) == labels).sum()) / len(labels)
        return MetricRecord({"accuracy": accuracy, "loss": float(cross_entropy(scores, labels))})

    def steps_per_pass(self, examples: int) -> int:
        """Batches in one pass. They are of equal size, so no tiny last one adds noise."""
        return -(-examples // self._config.batch_size)

    def one_pass(self, rows: NDArray[np.int64], rng: np.random.Generator) -> list[Batch]:
        """Each of `rows` once, shuffled and cropped at random."""
        tops, lefts = rng.integers(self._crops.shape[1], size=(2, len(rows)))
        picks = np.stack([rng.permutation(rows), tops, lefts])
        return np.array_split(picks, self.steps_per_pass(len(rows)), axis=1)

    def _inputs(self, pixels: NDArray[np.uint8]) -> Tensor:
        images = torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2)
        return images.float().sub_(self._mean).mul_(1 / self._spread)

    @torch.no_grad()
    def _step(
        self,
        weights: list[nn.Parameter],
        gradients: list[Tensor],
        velocities: list[Tensor],
        anchors: list[Tensor],
        proximal_mu: float,
    ) -> None:
        gradients = [gradient.contiguous() for gradient in gradients]
        for weight, gradient, anchor in zip(weights, gradients, anchors, strict=False):
            gradient.add_(weight - anchor, alpha=proximal_mu)  # Of FedProx's mu/2 |w - anchor|^2.
        # The functional form: the class costs more than the step, and a second to import.
        sgd(
            [*weights],
            gradients,
            [*velocities],
            fused=True,
            lr=self._config.learning_rate,
            momentum=self._config.momentum,
            weight_decay=self._config.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
