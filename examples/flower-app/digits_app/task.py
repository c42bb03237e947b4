"""The data and the model, in NumPy. `synchronize` declares the training loop."""

from functools import cache

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord
from sklearn.datasets import load_digits

from flclient.sync import synchronize

BATCH = 16
Weights = dict[str, np.ndarray]


@cache
def _digits(held_out: bool) -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    chosen = (np.arange(len(labels)) % 5 == 0) == held_out
    return (images[chosen] / 16).astype(np.float32), labels[chosen]


def initial_arrays(hidden_units: int = 64) -> ArrayRecord:
    """A network with one hidden layer."""
    random = np.random.default_rng(0)
    shapes = {"hidden": (64, hidden_units), "output": (hidden_units, 10)}
    scale = np.sqrt(2 / (64 + hidden_units))
    weights = (random.normal(0, scale, shape).astype(np.float32) for shape in shapes.values())
    return _record(dict(zip(shapes, weights, strict=True)))


def _record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def _weights(arrays: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in arrays.items()}


def _forward(weights: Weights, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(images @ weights["hidden"], 0)
    logits = hidden @ weights["output"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def _sgd_step(weights: Weights, images: np.ndarray, labels: np.ndarray, rate: float) -> Weights:
    hidden, error = _forward(weights, images)
    error[np.arange(len(labels)), labels] -= 1
    gradients = {
        "hidden": images.T @ (error @ weights["output"].T * (hidden > 0)),
        "output": hidden.T @ error,
    }
    return {name: weights[name] - rate / BATCH * gradients[name] for name in weights}


def train(arrays: ArrayRecord, part: int, parts: int, rate: float) -> tuple[ArrayRecord, int]:
    """One pass of SGD over one site's share. Returns the model and the number of images."""
    weights = _weights(arrays)
    images, labels = (column[part::parts] for column in _digits(held_out=False))
    with synchronize(weights) as sync:
        for start in range(0, len(labels), BATCH):
            batch = slice(start, start + BATCH)
            weights = sync.step(_sgd_step(weights, images[batch], labels[batch], rate))
    return _record(weights), len(labels)


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    """Accuracy and loss on the held-out images."""
    images, labels = _digits(held_out=True)
    chances = _forward(_weights(arrays), images)[1]
    accuracy = np.mean(chances.argmax(axis=1) == labels)
    loss = -np.log(chances[np.arange(len(labels)), labels] + 1e-12).mean()
    return MetricRecord({"accuracy": float(accuracy), "loss": float(loss)})
