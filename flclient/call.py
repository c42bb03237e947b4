"""One call of the app, as its declared training loop sees it."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from array_api_compat import array_namespace

from flcommon import flower_internals
from flcommon.codecs.lowbit import Shape, Tensor

Weights = Mapping[str, Tensor]


class Call:
    """Counts the loop's steps, and calls `pause` when it has taken those that it was allowed.

    `pause` gets the weights that it may change. `shapes` has those of the task's float arrays.
    """

    def __init__(self, pause: Callable[[Weights], None], shapes: Mapping[str, Shape]) -> None:
        self.steps = 0
        #: The step after which the loop pauses; None is never.
        self.pause_at: int | None = None
        #: Each of the task's arrays that a loop trains, with the first name of its tensor.
        self.trained: dict[str, str] = {}
        #: Copies of those as their last step left them, to compare with the reply. They are taken
        #: from step `copy_from` on, and as a loop ends if it was shorter. None takes none.
        self.copies: dict[str, Tensor] = {}
        self.copy_from: float | None = None
        #: Whether a mod of the user's stands between the loop and the server.
        self.has_mods = False
        #: For experiments: called after each step, and entered around each pause.
        self.on_step: list[Callable[[], None]] = []
        self.around_pause: list[Callable[[], AbstractContextManager[Any]]] = []
        self._pause, self._shapes = pause, shapes
        self._in_place = ChainMap[str, Tensor]()

    @contextmanager
    def training(self, weights: Weights, in_place: bool) -> Iterator[None]:
        """Around a loop. Weights that it trains `in_place` may change in another loop's step."""
        homes = {getattr(mod, "__module__", None) for mod in flower_internals.running_mods()}
        self.has_mods |= bool(homes - {"flclient.mod"})
        names = [
            n for n, shape in self._shapes.items() if n in weights and weights[n].shape == shape
        ]
        firsts: dict[int, str] = {}
        for name in names:
            self.trained[name] = firsts.setdefault(id(weights[name]), name)
            self.copies.pop(name, None)
        outer = self._in_place
        self._in_place = outer.new_child(dict(weights) if in_place else {})
        try:
            yield
        finally:
            self._in_place = outer
        self._copy(weights, set(names) - self.copies.keys())

    def step(self, weights: Weights) -> None:
        """After each step, with the weights of the loop that took it."""
        self.steps += 1
        for listener in self.on_step:
            listener()
        weights = self._in_place.new_child(weights)  # type: ignore[arg-type]
        if self.steps == self.pause_at and not self.has_mods:
            with ExitStack() as stack:
                for manager in self.around_pause:
                    stack.enter_context(manager())
                self._pause(weights)
        if self.steps >= (self.copy_from or math.inf):
            self._copy(weights, self.trained)

    def _copy(self, weights: Weights, names: Iterable[str]) -> None:
        for name in names if self.copy_from and not self.has_mods else ():
            if name in weights:
                self.copies[name] = array_namespace(weights[name]).asarray(weights[name], copy=True)


current_call: ContextVar[Call | None] = ContextVar("call", default=None)
