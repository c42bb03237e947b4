"""Local SGD and evaluation in PyTorch, on images that are already in memory."""

import contextlib
import copy
import os
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.sgd import sgd
from torch.utils.hooks import RemovableHandle

from flclient.sync import synchronize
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


def _generators() -> Any:
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def _swap_generators(states: list[Any]) -> None:
    """Exchange the global generators' states for the one in `states`."""
    (python, numpy, cpu, cuda), states[0] = states[0], _generators()
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(cuda)


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Seed the global generators of Python, NumPy and torch from `key`, and restore them after.

    It gives a context in which they are restored for a while.
    """
    seed, others = random.Random(repr(key)).getrandbits(32), [_generators()]

    @contextlib.contextmanager
    def aside() -> Iterator[None]:
        _swap_generators(others)
        try:
            yield
        finally:
            _swap_generators(others)

    random.seed(seed)
    np.random.seed(seed)
    if torch.accelerator.current_accelerator():  # What this build supports; nothing is started.
        torch.manual_seed(seed)  # A GPU that is not in use yet gets the seed when it starts.
    else:
        torch.default_generator.manual_seed(seed)  # Much quicker.
    try:
        yield aside
    finally:
        _swap_generators(others)


class _ModelCopies:
    """Copies of a model, each lent to one caller at a time with that caller's arrays in it."""

    def __init__(self, template: nn.Module, device: torch.device, training: bool) -> None:
        self._template, self._device, self._training = template, device, training
        self._free: list[nn.Module] = []

    @contextlib.contextmanager
    def holding(self, arrays: ArrayRecord) -> Iterator[nn.Module]:
        try:
            model = self._free.pop()
        except IndexError:
            model = copy.deepcopy(self._template).to(self._device).train(self._training)
        model.load_state_dict({name: torch.tensor(a) for name, a in from_record(arrays).items()})
        yield model
        self._free.append(model)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class _Sgd:
    """`torch.optim.SGD` takes seconds to import, and costs more than a small model's step."""

    def __init__(self, weights: list[nn.Parameter], config: ClientConfig) -> None:
        self.param_groups = [{"params": weights}]
        self.velocities = [torch.zeros_like(weight) for weight in weights]
        self._config, self._hooks = config, OrderedDict[int, Callable[[], None]]()

    def register_step_post_hook(self, hook: Callable[[], None]) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def step(self, gradients: list[Tensor]) -> None:
        with torch.no_grad():
            sgd(
                [*self.param_groups[0]["params"]],
                gradients,
                [*self.velocities],
                fused=True,
                lr=self._config.learning_rate,
                momentum=self._config.momentum,
                weight_decay=self._config.weight_decay,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
        for hook in self._hooks.values():
            hook()


class Learner:
    """Trains and evaluates one kind of model on one image set. No call depends on an earlier."""

    def __init__(self, model: nn.Module, data: ImageSet, config: ClientConfig) -> None:
        self._data = data
        self._config = config
        self._device = choose_device(config.device)
        self._for_training = _ModelCopies(model, self._device, training=True)
        self._for_evaluation = _ModelCopies(model, self._device, training=False)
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
            optimiser, losses = _Sgd(weights, self._config), []
            sizes = [weight.numel() for weight in weights]
            kept = () if momentum is None else torch.from_numpy(momentum).split(sizes)
            for velocity, part in zip(optimiser.velocities, kept, strict=False):
                velocity.copy_(part.view_as(velocity))
            with synchronize(model, optimiser):
                for rows, tops, lefts in batches:
                    labels = torch.from_numpy(self._data.train.labels[rows]).to(self._device)
                    scores = model(self._inputs(self._crops[rows, tops, lefts]))
                    losses.append((loss := cross_entropy(scores, labels)).detach())
                    found = torch.autograd.grad(loss, weights, materialize_grads=True)
                    gradients = [gradient.contiguous() for gradient in found]
                    for weight, gradient, anchor in zip(weights, gradients, anchors, strict=False):
                        # Of FedProx's mu/2 |w - anchor|^2.
                        gradient.add_(weight.detach() - anchor, alpha=proximal_mu)
                    optimiser.step(gradients)
            for velocity, part in zip(optimiser.velocities, kept, strict=False):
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
