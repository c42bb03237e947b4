"""The sending side of a stream, at either end."""

from collections.abc import Iterable, Iterator
from queue import Empty, SimpleQueue

from flcommon.frames import BEATS, Kind, frame


class Outbox:
    """Frames for gRPC to send in order, with a beat whenever there is nothing to say."""

    def __init__(self, silence_s: float) -> None:
        self.silence_s = silence_s
        self._queue: SimpleQueue[Iterable[bytes]] = SimpleQueue()
        self._last_words: tuple[bytes, ...] | None = None

    def put(self, frames: Iterable[bytes]) -> None:
        """Queue frames. They are drawn from `frames` only as fast as the network takes them."""
        self._queue.put(frames)

    def close(self, *last_words: bytes) -> None:
        """Drop what has not been sent, and end with these frames. Only the first call counts."""
        if self._last_words is None:
            self._last_words = last_words
            self._queue.put(())

    def __iter__(self) -> Iterator[bytes]:
        while self._last_words is None:
            for data in self._next():
                yield data
                if self._last_words is not None:
                    break
        yield from self._last_words

    def _next(self) -> Iterable[bytes]:
        try:
            return self._queue.get(timeout=self.silence_s / BEATS)
        except Empty:
            return [frame(Kind.BEAT)]
