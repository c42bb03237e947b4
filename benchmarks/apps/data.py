"""The apps' data sets, and the ways in which they are dealt to sites."""

import ast
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn import datasets

from flclient.workloads.config import DataConfig
from flclient.workloads.data import load

#: Inputs and targets.
Data = tuple[torch.Tensor, torch.Tensor]
#: From the training targets to the rows of each site.
Deal = Callable[[np.ndarray, np.random.Generator], list[np.ndarray]]

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
PACKAGES = ("asyncio", "email", "tkinter", "logging", "unittest", "xml")
#: A folder with CIFAR-10's parquet files; None downloads it.
cifar_path: Path | None = None


def _tensors(inputs: np.ndarray, targets: np.ndarray) -> Data:
    return torch.tensor(inputs, dtype=torch.float32), torch.tensor(targets)


def digits() -> Data:
    inputs, labels = datasets.load_digits(return_X_y=True)
    return _tensors(inputs / 16, labels)


def digit_images() -> Data:
    inputs, labels = digits()
    return torch.nn.functional.interpolate(inputs.view(-1, 1, 8, 8), 16), labels


def tumours() -> Data:
    """Features whose scales differ by a factor of 100,000."""
    return _tensors(*datasets.load_breast_cancer(return_X_y=True))


def diabetes() -> Data:
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    return _tensors(inputs * 20, ((targets[:, None] - 150) / 80).astype("f4"))


def friedman() -> Data:
    inputs, targets = datasets.make_friedman1(3000, noise=1, random_state=0)
    return _tensors(inputs - 0.5, ((targets[:, None] - 14) / 5).astype("f4"))


@cache
def cifar(samples: int = 4000) -> Data:
    images = load(DataConfig(name="cifar10", path=cifar_path, train_samples=samples)).train
    return _tensors((images.pixels.transpose(0, 3, 1, 2) - 120.0) / 64, images.labels)


@cache
def docstrings() -> Data:
    """The first tokens of the standard library's docstrings, labelled by their package."""
    from transformers import AutoTokenizer

    texts, labels = [], []
    for label, package in enumerate(PACKAGES):
        files = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        found = {ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef)}
        texts += (chosen := sorted(filter(None, found))[:220])
        labels += [label] * len(chosen)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=16)
    return torch.tensor(tokens["input_ids"]), torch.tensor(labels)


def alike(*sizes: float) -> Deal:
    """Random rows, in these proportions."""

    def deal(targets: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        ends = np.cumsum(sizes)[:-1] / sum(sizes) * len(targets)
        return np.split(rng.permutation(len(targets)), ends.astype(int))

    return deal


def by_target(sites: int, shards: int = 1) -> Deal:
    """Each site gets some shards of the rows, sorted by their target."""

    def deal(targets: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        pieces = np.array_split(np.argsort(targets.ravel(), kind="stable"), sites * shards)
        hands = rng.permutation(len(pieces)).reshape(sites, shards)
        return [np.concatenate([pieces[index] for index in hand]) for hand in hands]

    return deal


def dirichlet(sites: int, alpha: float) -> Deal:
    """Sites of unequal sizes and classes. Each gets two more rows, so that none is empty."""

    def deal(targets: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        odds = rng.dirichlet([alpha] * sites, targets.max() + 1)
        owners = np.array([rng.choice(sites, p=odds[label]) for label in targets])
        owners[: 2 * sites] = np.arange(2 * sites) % sites
        return [np.flatnonzero(owners == site) for site in range(sites)]

    return deal


def last_alone_has(classes: Sequence[int], sites: int, more: float = 0.0) -> Deal:
    """The last site has every row of `classes`, and the share `more` of the others."""

    def deal(targets: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        its = np.isin(targets, classes) | (rng.random(len(targets)) < more)
        return [*np.array_split(np.flatnonzero(~its), sites - 1), np.flatnonzero(its)]

    return deal
