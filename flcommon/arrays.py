"""Models as named NumPy arrays, and the arithmetic that server and client share.

A *change* has the same names as its model. It holds each weight as a difference and each buffer
as its new value, so that no optimiser or quantiser ever touches a count or a running variance.
Nothing here alters its arguments.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]

MAX_MODEL_BYTES = 2**30
VARIANCES = ("running_var", "moving_variance")
_STATISTICS = (*VARIANCES, "running_mean", "moving_mean")


def is_buffer(name: str, array: np.ndarray) -> bool:
    """Whether an array is a count or a statistic, and not a trained weight.

    In a model given as a bare list the names say nothing, so every vector is taken for one.
    """
    return (
        array.dtype.kind != "f"
        or name.endswith(_STATISTICS)
        or (name.isdigit() and array.ndim <= 1)
    )


def weights(model: Arrays) -> Arrays:
    return {name: array for name, array in model.items() if not is_buffer(name, array)}


def buffers(model: Arrays) -> Arrays:
    return {name: array for name, array in model.items() if is_buffer(name, array)}


def size_bytes(model: Arrays) -> int:
    return sum(array.nbytes for array in model.values())


def norm(arrays: Iterable[np.ndarray]) -> float:
    """The L2 norm over all arrays. It is not finite if any value is not."""
    wide = (np.asarray(array, np.result_type(array, np.float32)) for array in arrays)
    return math.sqrt(sum(float(np.vdot(array, array)) for array in wide))


def cast_like(model: Arrays, template: Arrays) -> Arrays:
    """Give `model` the order and types of `template`, rounding to whole numbers where due."""
    return {
        name: np.asarray(
            np.rint(model[name])
            if like.dtype.kind != "f" == model[name].dtype.kind
            else model[name],
            dtype=like.dtype,
        )
        for name, like in template.items()
    }


def change_from(base: Arrays, model: Arrays) -> Arrays:
    """The change that takes `base` to `model`."""
    return {
        name: model[name] if is_buffer(name, array) else np.asarray(model[name] - array)
        for name, array in base.items()
    }


def apply_change(base: Arrays, change: Arrays) -> Arrays:
    moved = {name: array + change[name] for name, array in weights(base).items()}
    return cast_like(change | moved, base)


def average(models: Sequence[Arrays], shares: Sequence[float]) -> Arrays:
    """The mean of `models`, each counted in proportion to its share."""
    total = sum(shares)
    mean = {name: array * (shares[0] / total) for name, array in models[0].items()}
    for model, share in zip(models[1:], shares[1:], strict=True):
        for name in mean:
            mean[name] += model[name] * (share / total)
    return cast_like(mean, models[0])


def misfit(model: Arrays, template: Arrays) -> str | None:
    """Say how `model` differs from `template` in names or shapes, if it does."""
    if odd := model.keys() ^ template.keys():
        return f"array {min(odd)[:80]!r} is in only one of the update and the model"
    for name, like in template.items():
        if model[name].shape != like.shape:
            return f"array {name!r} has shape {model[name].shape}, not {like.shape}"
    return None


def conform(model: Arrays, template: Arrays) -> Arrays:
    """`cast_like` for a model from outside. Raises ValueError if it does not fit."""
    if fault := misfit(model, template):
        raise ValueError(fault)
    for name, like in template.items():
        if like.dtype.kind != "f" and not np.isfinite(model[name]).all():
            raise ValueError(f"array {name!r} must hold whole numbers, not NaN or infinite values")
    return cast_like(model, template)
