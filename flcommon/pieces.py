"""The pieces of a relayed transfer, and the gRPC service by which a parent serves its children.

The server and the relays run the same service. A child always calls its parent, once for each tree.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from weakref import WeakValueDictionary

import grpc
import numpy as np

from flcommon import frames
from flcommon.flower_internals import WireError
from flcommon.padding import padded
from flcommon.relay import Order
from flcommon.resumable import take
from hybridflow_utils.errors import InputError

SERVICE = "hybridflow.v1.Relay"
FETCH, ADD = "Fetch", "Add"
_TRANSFER, _TREE, _START = "transfer", "tree", "start"
#: How soon a waiting thread notices that its call has ended.
_CHECK_S = 1.0
_T = TypeVar("_T", bound="Transfer")


def cut(parts: Iterable[bytes | memoryview], sizes: Iterable[int]) -> list[list[memoryview]]:
    """The same bytes in runs of these sizes. Nothing is copied."""
    rest = deque(memoryview(part) for part in parts)
    return [take(rest, size) for size in sizes]


def headers(name: str, order: Order, tree: int, start: int) -> list[tuple[str, str]]:
    """What opens a child's call."""
    fields = {frames.NAME_HEADER: name, _TRANSFER: order.transfer, _TREE: tree, _START: start}
    return [(key, str(value)) for key, value in fields.items()]


class Transfer:
    """One party's share in a transfer. In each tree, pieces become ready in order."""

    def __init__(self, order: Order) -> None:
        self.order = order
        #: For each tree, the first piece that is not ready.
        self.ready = [branch.start for branch in order.branches]
        self.closed = False
        self._changed = [threading.Condition() for _ in order.branches]

    def unfinished(self) -> list[int]:
        """The trees that still lack a piece."""
        return [t for t, branch in enumerate(self.order.branches) if self.ready[t] < branch.stop]

    def read(self, tree: int, start: int, wanted: Callable[[], bool]) -> Iterator[bytes]:
        """A tree's pieces as they go on the wire, each as soon as it is ready."""
        for piece in range(start, self.order.branches[tree].stop):
            with self._changed[tree]:
                while self.ready[tree] <= piece:
                    if self.closed or not wanted():
                        return
                    self._changed[tree].wait(_CHECK_S)
            data = b"".join(self._parts(piece))
            yield data.ljust(padded(len(data)), b"\0")

    def _parts(self, piece: int) -> list[memoryview]:
        raise NotImplementedError

    def unpad(self, piece: int, data: bytes) -> bytes:
        span = self.order.span(piece)
        if len(data) < span.stop - span.start:
            raise WireError("a piece is too short")
        return data[: span.stop - span.start]


class Download(Transfer):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self.pieces: list[list[memoryview]] = [[] for _ in range(order.branches[-1].stop)]

    def put(self, tree: int, data: bytes) -> None:
        """Add a tree's next piece."""
        with self._changed[tree]:
            self.pieces[self.ready[tree]] = [memoryview(data)]
            self.ready[tree] += 1
            self._changed[tree].notify_all()

    def fill(self, parts: Iterable[bytes]) -> None:
        """Serve all pieces from these bytes."""
        self.pieces = cut(parts, [self.order.piece_bytes] * len(self.pieces))
        self.ready = [branch.stop for branch in self.order.branches]

    def serve(self, child: str, tree: int, start: int, call: grpc.RpcContext) -> Iterator[bytes]:
        return self.read(tree, start, call.is_active)

    def _parts(self, piece: int) -> list[memoryview]:
        return self.pieces[piece]


class Upload(Transfer):
    """Adds the children's pieces to `total`. A piece is ready when every child's is in."""

    def __init__(self, order: Order, total: np.ndarray) -> None:
        super().__init__(order)
        self.total, self._bytes = total, total.view(np.uint8)
        self._next = [dict.fromkeys(branch.children, branch.start) for branch in order.branches]
        self.ready = [b.start if b.children else b.stop for b in order.branches]

    def add(self, child: str, tree: int, incoming: Iterator[bytes]) -> None:
        branch, progress = self.order.branches[tree], self._next[tree]
        for piece, data in zip(range(branch.start, branch.stop), incoming, strict=False):
            values = np.frombuffer(self.unpad(piece, data), self.total.dtype)
            with self._changed[tree]:
                if self.closed or progress[child] != piece:
                    raise WireError("the sum is over, or has this piece already")
                into = self._bytes[self.order.span(piece)].view(self.total.dtype)
                into += values
                progress[child] += 1
                self.ready[tree] = min(progress.values())
                self._changed[tree].notify_all()

    def _parts(self, piece: int) -> list[memoryview]:
        return [self._bytes[self.order.span(piece)].data]


class PieceService:
    """Serves each open transfer to the children that its order names, while its owner keeps it.

    `check` raises `InputError` unless a call is that of the named site. A child that comes before
    the parent's own order waits up to `wait_s`. `on_added` runs when a child's call has ended.
    """

    def __init__(
        self,
        check: Callable[[str, grpc.ServicerContext], None],
        wait_s: float = 0.0,
        on_added: Callable[[], None] = lambda: None,
    ) -> None:
        self._check, self._wait_s, self._on_added = check, wait_s, on_added
        self._transfers: WeakValueDictionary[str, Transfer] = WeakValueDictionary()
        self._opened = threading.Condition()

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            FETCH: grpc.unary_stream_rpc_method_handler(self._fetch),
            ADD: grpc.stream_unary_rpc_method_handler(self._add),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def open(self, transfer: Transfer) -> None:
        with self._opened:
            self._transfers[transfer.order.transfer] = transfer
            self._opened.notify_all()

    def _fetch(self, _: bytes, call: grpc.ServicerContext) -> Iterator[bytes]:
        download, child, tree, start = self._admit(Download, call)
        return download.serve(child, tree, start, call)

    def _add(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> bytes:
        upload, child, tree, _ = self._admit(Upload, call)
        try:
            upload.add(child, tree, incoming)
        except WireError as error:
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            self._on_added()
        return b""

    def _admit(self, kind: type[_T], call: grpc.ServicerContext) -> tuple[_T, str, int, int]:
        asked = dict(call.invocation_metadata())
        try:
            child, tree, start = asked[frames.NAME_HEADER], int(asked[_TREE]), int(asked[_START])
            self._check(child, call)
            with self._opened:
                transfer = self._opened.wait_for(
                    lambda: self._transfers.get(asked[_TRANSFER]), self._wait_s
                )
            if isinstance(transfer, kind):
                branch = transfer.order.branches[tree]
                if child in branch.children and branch.start <= start < branch.stop:
                    return transfer, child, tree, start
            reason = "no such transfer is open to this site"
        except InputError as error:
            reason = str(error)
        except (LookupError, ValueError):
            reason = "the call names no piece"
        call.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        raise AssertionError("abort raises")
