"""Local SGD and evaluation in PyTorch, on images that are already in memory."""

import contextlib
import copy
import functools
import itertools
import random
import threading
from collections.abc import Iterator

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

EVALUATION_BATCH = 200


@functools.cache
def device() -> torch.device:
    """The GPU if there is one. A process that has asked can no longer fork workers to use it."""
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch from `key`, and restore them after."""
    seed = random.Random(repr(key)).getrandbits(32)
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


class _Slot:
    """One copy of a model, made on first use, into which each caller in turn loads its arrays."""

    def __init__(self, template: nn.Module, training: bool) -> None:
        self._template = template
        self._training = training
        self._lock = threading.Lock()

    @functools.cached_property
    def _model(self) -> nn.Module:
        return copy.deepcopy(self._template).to(device()).train(self._training)

    @contextlib.contextmanager
    def holding(self, arrays: ArrayRecord) -> Iterator[nn.Module]:
        with self._lock:
            model = from_record(arrays)
            self._model.load_state_dict({name: torch.tensor(model[name]) for name in model})
            yield self._model


class Learner:
    """Trains and evaluates one kind of model on one image set. No call depends on an earlier."""

    def __init__(self, model: nn.Module, data: ImageSet, config: ClientConfig) -> None:
        self._data = data
        self._config = config
        self._trainee = _Slot(model, training=True)
        self._examinee = _Slot(model, training=False)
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
        rows: NDArray[np.int64],
        steps: int,
        proximal_mu: float,
        rng: np.random.Generator,
    ) -> tuple[ArrayRecord, float]:
        """Take `steps` steps of SGD from `arrays`; return the result and its mean training loss."""
        with self._trainee.holding(arrays) as model:
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            anchors = [weight.detach().clone() for weight in weights] if proximal_mu else []
            velocities = [torch.zeros_like(weight) for weight in weights]
            losses = []
            for images, labels in itertools.islice(self._batches(rows, rng), steps):
                loss = cross_entropy(model(images), labels)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                self._step(weights, list(gradients), velocities, anchors, proximal_mu)
                losses.append(loss.detach())
            return ArrayRecord(model.state_dict()), float(torch.stack(losses).mean())

    @torch.no_grad()
    def evaluate(self, arrays: ArrayRecord) -> MetricRecord:
        """Accuracy and mean loss on the test set."""
        test = self._data.test
        with self._examinee.holding(arrays) as model:
            starts = range(0, len(test.labels), EVALUATION_BATCH)
            batches = (self._inputs(test.pixels[i : i + EVALUATION_BATCH]) for i in starts)
            scores = torch.cat([model(batch) for batch in batches]).cpu()
        labels = torch.from_numpy(test.labels)
        accuracy = int((scores.argmax(1) == labels).sum()) / len(labels)
        return MetricRecord({"accuracy": accuracy, "loss": float(cross_entropy(scores, labels))})

    def steps_per_pass(self, examples: int) -> int:
        """Batches in one pass. They are of equal size, so no tiny last one adds noise."""
        return -(-examples // self._config.batch_size)

    def _batches(
        self, rows: NDArray[np.int64], rng: np.random.Generator
    ) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            tops, lefts = rng.integers(self._crops.shape[1], size=(2, len(rows)))
            picks = np.stack([rng.permutation(rows), tops, lefts])
            for batch, top, left in np.array_split(picks, self.steps_per_pass(len(rows)), axis=1):
                labels = torch.from_numpy(self._data.train.labels[batch]).to(device())
                yield self._inputs(self._crops[batch, top, left]), labels

    def _inputs(self, pixels: NDArray[np.uint8]) -> Tensor:
        images = torch.from_numpy(pixels).to(device()).permute(0, 3, 1, 2)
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
