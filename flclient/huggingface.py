"""Declares the training loop of Hugging Face's `Trainer`."""

from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from flclient.call import Call, current_call
from flclient.sync import trained_tensors
from flcommon.codecs.lowbit import Tensor


class SyncCallback(TrainerCallback):
    """`synchronize` for a `Trainer`: pass it in `callbacks`.

    A task's arrays are named as in the model's `state_dict`, or as `get_peft_model_state_dict`
    names an adapter's. Under a server that is not HybridFLow's it does nothing.
    """

    def __init__(self) -> None:
        self._call: Call | None = None
        self._loop = ExitStack()
        self._weights: dict[str, Tensor] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # `Trainer` tells no callback of an exception, so a hook on the optimiser could outlive its
        # loop. Steps are counted by its events instead, and a loop that failed is dropped here.
        self._call, self._loop = current_call.get(), ExitStack()
        if self._call:
            self._weights = _trained(parts["model"], parts["optimizer"])
            self._loop.enter_context(self._call.training(self._weights, in_place=True))

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._call:
            self._call.step(self._weights)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._call = None
        self._loop.close()


def _trained(model: Any, optimizer: Any) -> dict[str, Tensor]:
    """The trained tensors, under each name that a task may give them."""
    weights = trained_tensors(model, optimizer)
    for adapter in getattr(model, "peft_config", ()):
        from peft import get_peft_model_state_dict

        # Whether to save the embeddings is otherwise decided by a request to the Hub.
        named = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
        weights |= trained_tensors(named, optimizer)
    return weights
