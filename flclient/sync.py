"""The line by which an app declares its training loop."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from flclient.call import Call, current_call
from flcommon.codecs.lowbit import Tensor


@contextmanager
def synchronize(model: Any, optimizer: Any = None) -> Iterator["Sync"]:
    """Let the server exchange the weights that a loop trains, while it runs.

    With a PyTorch `optimizer`, `model` is a Module or a dict of tensors, and the loop needs no
    change. Without one, `model` is a dict of the arrays that the loop trains, and the loop passes
    them through `step` after each update. Names are those of the task's arrays.
    Under a server that is not HybridFLow's it does nothing.
    """
    if optimizer is None and not isinstance(model, Mapping):
        raise TypeError("synchronize takes a model and its optimizer, or a dict of arrays")
    call = current_call.get()
    if call is None:
        yield Sync()
    elif optimizer is None:
        copies = _Copies(model)
        with call.training(copies, in_place=False):
            yield Sync(call, copies)
    else:
        tensors = trained_tensors(model, optimizer)
        with (
            call.training(tensors, in_place=True),
            optimizer.register_step_post_hook(lambda *_: call.step(tensors)),
        ):
            yield Sync()


class Sync:
    """For a loop that has no PyTorch optimiser."""

    def __init__(self, call: Call | None = None, copies: "_Copies | None" = None) -> None:
        self._call, self._copies = call, copies

    def step(self, arrays: Mapping[str, Any]) -> Any:
        """Count a step that led to `arrays`, and return the arrays to go on from."""
        if self._call is None or self._copies is None:
            return arrays
        self._copies.follow(arrays)
        self._call.step(self._copies)
        return {**arrays, **self._copies.as_given()}


class _Copies(Mapping[str, Tensor]):
    """A loop's arrays, each as a NumPy copy once it is asked for: they may be immutable."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.follow(arrays)

    def follow(self, arrays: Mapping[str, Any]) -> None:
        self._given, self._copies = dict(arrays), dict[str, np.ndarray]()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._copies:
            self._copies[name] = np.array(self._given[name])
        return self._copies[name]

    def __contains__(self, name: object) -> bool:
        return name in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def as_given(self) -> dict[str, Any]:
        """The copies that were made, in the library of their originals."""
        return {n: array_namespace(self._given[n]).asarray(a) for n, a in self._copies.items()}


def trained_tensors(model: Any, optimizer: Any) -> dict[str, Tensor]:
    """The tensors that `optimizer` trains, by name. Tied ones are one object."""
    named = model if isinstance(model, Mapping) else model.state_dict()
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    trained = {_place(weight): _values(weight) for weight in weights if weight.requires_grad}
    tensors = {name: each for name, each in named.items() if hasattr(each, "data_ptr")}
    return {name: trained[at] for name, each in tensors.items() if (at := _place(each)) in trained}


def _values(weight: Tensor) -> Tensor:
    """A view that autograd does not watch. NumPy's calls cost less than PyTorch's."""
    values = weight.data
    return values.numpy() if values.is_cpu and "bfloat16" not in str(values.dtype) else values


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
