"""Models as named NumPy arrays, and the arithmetic that server and client share.

A *change* has the same names as its model. It holds each weight as a difference and each buffer
as its new value, so that no optimiser or quantiser ever touches a count or a running variance.
Where a weight is not finite, as in an attention mask, the difference is taken from zero.
Nothing here alters its arguments.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np

Arrays = dict[str, np.ndarray]

VARIANCES = ("running_var", "moving_variance")
_STATISTICS = (*VARIANCES, "running_mean", "moving_mean")
#: Changes of arrays up to this size are float64, so that a statistic can shrink by any factor.
_SMALL = 4096
_MOST_COMPARED = 16  # arrays of one size that begin and end alike, in the search for ties


def is_statistic(name: str, array: np.ndarray) -> bool:
    """Whether an array is known to be a count or a statistic, and not a trained weight."""
    return array.dtype.kind != "f" or name.endswith(_STATISTICS)


def is_buffer(name: str, array: np.ndarray) -> bool:
    """Whether it may be one. In a model given as a bare list, any vector may."""
    return is_statistic(name, array) or (name.isdigit() and array.ndim <= 1)


def weights(model: Mapping[str, np.ndarray]) -> Arrays:
    return {name: array for name, array in model.items() if not is_buffer(name, array)}


def buffers(model: Arrays) -> Arrays:
    return {name: array for name, array in model.items() if is_buffer(name, array)}


def size_bytes(model: Arrays) -> int:
    return sum(array.nbytes for array in model.values())


def square(array: np.ndarray) -> float:
    """The sum of squares. It is not finite if any value is not, or if it overflows."""
    wide = np.asarray(array, np.result_type(array, np.float32))
    return float(np.vdot(wide, wide))


def finite_part(array: np.ndarray) -> np.ndarray:
    """`array` with zeros in place of NaN and infinite values."""
    if math.isfinite(square(array)):
        return array
    return np.nan_to_num(array, posinf=0, neginf=0)


def norm(arrays: Iterable[np.ndarray]) -> float:
    """The L2 norm of the finite values of all arrays."""
    total = 0.0
    for array in arrays:
        quick = square(array)
        total += quick if math.isfinite(quick) else square(finite_part(array).astype(np.float64))
    return math.sqrt(total)


def sign(array: np.ndarray) -> int:
    """1 if no value is negative, or else -1 if none is positive, or else 0."""
    return 1 if array.min(initial=0) == 0 else -1 if array.max(initial=0) == 0 else 0


def is_symmetric(array: np.ndarray) -> bool:
    """Whether this is a matrix that equals its transpose, as a covariance does."""
    is_square = array.ndim == 2 and array.shape[0] == array.shape[1] > 1
    return is_square and np.array_equal(array[0], array[:, 0]) and np.array_equal(array, array.T)


def ties(model: Arrays) -> dict[str, tuple[str, bool]]:
    """For each array that repeats an earlier one: that one's name, and whether it is transposed."""
    found, alike = {}, defaultdict[Hashable, list[str]](list)
    for name, array in model.items():
        if array.size < 2:
            continue
        earlier = alike[array.dtype, array.size, array.flat[0], array.flat[-1]]
        for other, transposed in product(earlier[:_MOST_COMPARED], (False, True)):
            if np.array_equal(array, model[other].T if transposed else model[other]):
                found[name] = other, transposed
                break
        else:
            earlier.append(name)
    return found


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


def difference(name: str, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The entry of a change that takes one array from `old` to `new`."""
    if is_buffer(name, old):
        return new
    wide = np.result_type(old, np.float64 if old.size <= _SMALL else np.float32)
    return np.asarray(np.subtract(new, finite_part(old), dtype=wide))


class Change(Mapping[str, np.ndarray]):
    """The change from `base` to `trained`, in which an array that it lacks is unchanged.

    Each entry is worked out when it is read. So `model` stays exact, and takes no further memory.
    """

    def __init__(self, base: Arrays, trained: Arrays) -> None:
        self.base, self.model = base, {name: trained.get(name, old) for name, old in base.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        return difference(name, self.base[name], self.model[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)


def apply_change(base: Arrays, change: Mapping[str, np.ndarray]) -> Arrays:
    if isinstance(change, Change) and change.base is base:
        return dict(change.model)
    moved = {name: finite_part(array) + change[name] for name, array in weights(base).items()}
    return cast_like({n: moved[n] if n in moved else change[n] for n in base}, base)


def average(models: Sequence[Arrays], shares: Sequence[float]) -> Arrays:
    """The mean of `models`, each counted in proportion to its share."""
    total = sum(shares)
    counted = [(model, share / total) for model, share in zip(models, shares, strict=True) if share]
    mean = {name: sum(model[name] * share for model, share in counted) for name in models[0]}
    return cast_like({name: np.asarray(array) for name, array in mean.items()}, models[0])


def misfit(model: Arrays, template: Arrays) -> str | None:
    """Say how `model` differs from `template` in names or shapes, if it does."""
    if odd := model.keys() ^ template.keys():
        name = min(odd)
        return f"array {name[:80]!r} is {'missing' if name in template else 'not in the model'}"
    for name, like in template.items():
        if model[name].shape != like.shape:
            return f"array {name!r} has shape {model[name].shape}, not {like.shape}"
    return None


def conform(model: Arrays, template: Arrays, is_mean: bool = False) -> Arrays:
    """`cast_like` for arrays from outside, which may be only some of the template's.

    Raises ValueError if they do not fit. Only a mean, or a single count, is rounded to integers.
    """
    template = {name: like for name, like in template.items() if name in model}
    if fault := misfit(model, template):
        raise ValueError(fault)
    for name, like in template.items():
        if like.dtype.kind != "f" and not np.isfinite(model[name]).all():
            raise ValueError(f"array {name!r} must hold whole numbers, not NaN or infinite values")
        may_round = (
            is_mean or like.size == 1 or not like.dtype.kind != "f" == model[name].dtype.kind
        )
        if not may_round and (model[name] % 1).any():
            raise ValueError(
                f"array {name!r} holds fractions, but began as {like.dtype}; make it float"
            )
    return cast_like(model, template)
