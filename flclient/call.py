"""One call of the app, as its declared training loop sees it."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, cast

from flcommon import flower_internals
from flcommon.codecs.lowbit import Tensor


class Call:
    """Counts the loop's steps, and calls `pause` when it has taken those that it was allowed."""

    def __init__(self, pause: Callable[[], None]) -> None:
        self.steps = 0
        #: The step after which the loop pauses; None is never.
        self.pause_at: int | None = None
        #: The tensors that the loops train, as they are now.
        self.weights = ChainMap[str, Tensor]()
        #: Whether a mod of the user's stands between the loop and the server.
        self.has_mods = False
        #: Called as a loop ends.
        self.on_leave: Callable[[], None] = lambda: None
        #: For experiments: called after each step, and entered around each pause.
        self.on_step: list[Callable[[], None]] = []
        self.around_pause: list[Callable[[], AbstractContextManager[Any]]] = []
        self._pause = pause

    @contextmanager
    def training(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Around a loop."""
        self.weights.maps.insert(0, cast(Any, weights))
        homes = {getattr(mod, "__module__", None) for mod in flower_internals.running_mods()}
        self.has_mods = bool(homes - {"flclient.mod"})
        yield
        self.on_leave()

    def step(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """After each step. A loop that makes new arrays in each gives them."""
        if weights is not None:
            self.weights.maps[0] = cast(Any, weights)
        self.steps += 1
        for listener in self.on_step:
            listener()
        if self.steps == self.pause_at and not self.has_mods:
            with ExitStack() as stack:
                for manager in self.around_pause:
                    stack.enter_context(manager())
                self._pause()


current_call: ContextVar[Call | None] = ContextVar("call", default=None)
