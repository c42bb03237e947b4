"""The apps. Those in `UNSEEN` had no part in the design."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from flwr.serverapp.strategy import FedAdam, FedAvg, FedAvgM, FedMedian
from torch import nn
from torch.optim import SGD, Adam, RMSprop

from benchmarks.apps import data
from benchmarks.apps.data import alike, by_target, dirichlet, last_alone_has
from flclient.workloads.models.small import cnn, cnn_bn


@dataclass(frozen=True)
class App:
    load: Callable[[], data.Data]
    deal: data.Deal
    model: Callable[[], nn.Module]
    optimiser: Callable[[Iterable[nn.Parameter]], Any]
    rounds: int
    epochs: int = 1
    batch: int = 32
    #: The last `slow` sites compute five times slower.
    slow: int = 0
    strategy: Callable[..., FedAvg] = FedAvg
    #: The seconds of a whole model, each way.
    transfer_s: float = 20.0


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def lenet() -> nn.Module:
    first = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, *second, nn.Flatten(), mlp(128, 10))


class Recurrent(nn.Module):
    """Reads a digit row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows, self.head = nn.GRU(8, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.rows(inputs.view(-1, 8, 8))[1][0])


class Transformer(nn.Module):
    """A pretrained BERT with a new head, trained whole or through LoRA."""

    def __init__(self, lora: bool = False) -> None:
        import peft
        from transformers import AutoModel, logging

        logging.disable_progress_bar()
        super().__init__()
        self.body = AutoModel.from_pretrained(data.ENCODER, add_pooling_layer=False)
        if lora:
            adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
            self.body = peft.get_peft_model(self.body, adapters)
        self.head = nn.Linear(128, len(data.PACKAGES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(tokens, attention_mask=tokens > 0).last_hidden_state[:, 0])


def sgd(rate: float, momentum: float = 0.9) -> Any:
    return partial(SGD, lr=rate, momentum=momentum)


def adam(rate: float) -> Any:
    return partial(Adam, lr=rate, fused=True)


def equal(sites: int) -> data.Deal:
    return alike(*[1] * sites)


on_fast_links = partial(App, transfer_s=0.5)
SOLVER = partial(torch.optim.LBFGS, max_iter=30, line_search_fn="strong_wolfe")
SOFTMAX, MLP = partial(nn.Linear, 64, 10), partial(mlp, 64, 10)
CNN, CNN_BN = partial(cnn, (3, 32, 32), 10), partial(cnn_bn, (3, 32, 32), 10)
MORE_CIFAR = partial(data.cifar, 16_000)

SEEN = {
    "Logistic, unscaled, L-BFGS, 4 alike": App(
        data.tumours, equal(4), partial(nn.Linear, 30, 2), SOLVER, 15, batch=1000
    ),
    "Linear regression, 5 epochs, 6 skewed": App(
        data.diabetes, by_target(6), partial(nn.Linear, 10, 1), sgd(0.05, 0), 20, epochs=5
    ),
    "Softmax, 4 sites, one big and slow": App(
        data.digits, last_alone_has([7, 8, 9], 4, 0.55), SOFTMAX, sgd(0.1, 0), 15, slow=1
    ),
    "Softmax, 5 sites, one rare and slow": App(
        data.digits, last_alone_has([8, 9], 5), SOFTMAX, sgd(0.1), 20, slow=1
    ),
    "MLP, SGD 0.01, 10 alike": App(data.digits, equal(10), MLP, sgd(0.01), 30),
    "MLP, Adam 0.01, 20 unequal": App(data.digits, dirichlet(20, 0.1), MLP, adam(0.01), 25),
    "MLP, SGD 0.05, 9 skewed, 3 slow": App(
        data.digits, by_target(9, 2), MLP, sgd(0.05), 40, slow=3
    ),
    "CNN, SGD 0.1, 4 alike": App(data.digit_images, equal(4), lenet, sgd(0.1), 12),
    "CIFAR CNN, SGD 0.05, 2 skewed": App(data.cifar, dirichlet(2, 1), CNN, sgd(0.05), 15),
    "CIFAR CNN, SGD 0.05, 10 of one class": App(data.cifar, by_target(10), CNN, sgd(0.05), 20),
    "CIFAR CNN-BN, Adam 0.001, 35 unequal": App(
        data.cifar, dirichlet(35, 0.5), CNN_BN, adam(0.001), 20
    ),
    "BERT whole, Adam 0.0003, 3 alike": App(data.docstrings, equal(3), Transformer, adam(3e-4), 8),
    "GRU, SGD 0.3, 8 unequal, 2 slow": App(
        data.digits, dirichlet(8, 0.5), Recurrent, sgd(0.3), 25, slow=2
    ),
    "Fast links: CIFAR CNN, SGD 0.05, 2 skewed": on_fast_links(
        data.cifar, by_target(2, 7), CNN, sgd(0.05), 15
    ),
    "Fast links: CIFAR CNN, SGD 0.05, 12 skewed": on_fast_links(
        MORE_CIFAR, by_target(12, 7), CNN, sgd(0.05), 12
    ),
    "Fast links: CIFAR CNN, SGD 0.01, 5 unequal": on_fast_links(
        MORE_CIFAR, dirichlet(5, 0.5), CNN, sgd(0.01), 10
    ),
    "Fast links: CIFAR CNN-BN, Adam 0.003, 4 alike": on_fast_links(
        MORE_CIFAR, equal(4), CNN_BN, adam(0.003), 8
    ),
    "Fast links: MLP, SGD 0.02, 4 skewed": on_fast_links(
        data.digits, by_target(4, 3), MLP, sgd(0.02), 10, batch=4
    ),
    "Fast links: GRU, Adam 0.01, 3 unequal, 1 slow": on_fast_links(
        data.digits, dirichlet(3, 0.5), Recurrent, adam(0.01), 8, batch=8, slow=1
    ),
    "Fast links: MLP regression, SGD 0.03, 6 skewed": on_fast_links(
        data.friedman, by_target(6, 2), partial(mlp, 10, 1), sgd(0.03), 12, batch=8
    ),
    "Fast links: CIFAR CNN, SGD 0.02, momentum 0.99, 4 skewed": on_fast_links(
        partial(data.cifar, 6000), by_target(4, 7), CNN, sgd(0.02, 0.99), 10
    ),
    "Fast links: CNN, SGD 0.03, momentum 0.98, 3 alike": on_fast_links(
        data.digit_images, equal(3), lenet, sgd(0.03, 0.98), 8, batch=16
    ),
}
UNSEEN = {
    "BERT LoRA, Adam 0.003, 6 unequal": App(
        data.docstrings, dirichlet(6, 0.5), partial(Transformer, lora=True), adam(0.003), 12
    ),
    "MLP regression, Adam 0.003, 5 unequal, 1 slow": App(
        data.friedman, alike(9, 4, 3, 1, 2), partial(mlp, 10, 1), adam(0.003), 25, slow=1
    ),
    "CNN, Adam 0.003, 3 epochs, 3 skewed, FedAvgM": App(
        data.digit_images,
        by_target(3, 3),
        lenet,
        adam(0.003),
        10,
        epochs=3,
        strategy=partial(FedAvgM, server_momentum=0.5),
    ),
    "GRU, Adam 0.02, 12 skewed, 3 slow": App(
        data.digits, by_target(12, 3), Recurrent, adam(0.02), 20, slow=3
    ),
    "CNN, SGD 0.05, 2 epochs, 6 alike, 1 slow": App(
        data.digit_images, equal(6), lenet, sgd(0.05), 15, epochs=2, slow=1
    ),
    "MLP, SGD 0.05, half of 30 sampled, FedAdam": App(
        data.digits,
        dirichlet(30, 0.3),
        MLP,
        sgd(0.05, 0),
        30,
        batch=8,
        strategy=partial(FedAdam, fraction_train=0.5, eta=0.02),
    ),
    "CIFAR CNN-BN, SGD 0.1, 7 alike, FedMedian": App(
        data.cifar, equal(7), CNN_BN, sgd(0.1), 15, strategy=FedMedian
    ),
    "Fast links: CIFAR CNN-BN, SGD 0.2, 9 unequal, 2 slow": on_fast_links(
        MORE_CIFAR, dirichlet(9, 0.3), CNN_BN, sgd(0.2), 8, slow=2
    ),
    "Fast links: BERT whole, Adam 0.001, 2 skewed": on_fast_links(
        data.docstrings, by_target(2, 4), Transformer, adam(0.001), 5, batch=16
    ),
    "Fast links: Softmax, SGD 0.3, 4 epochs, 7 skewed": on_fast_links(
        data.digits, by_target(7, 2), SOFTMAX, sgd(0.3), 10, epochs=4, batch=16
    ),
    "Fast links: CNN, RMSprop 0.003, 5 unequal": on_fast_links(
        data.digit_images, dirichlet(5, 0.3), lenet, partial(RMSprop, lr=0.003), 10, batch=8
    ),
}
