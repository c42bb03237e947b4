"""A site's part in relayed transfers: it calls its parents, and may serve children."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

import grpc
from flwr.app import Array, ArrayRecord, Message, RecordDict

from flcommon import connections, flower_internals, frames, memory, pieces, relay, wire
from flcommon.credentials import RELAY_NAME, Identity, relay_identity
from flcommon.flower_internals import WireError
from flcommon.pieces import Download, PieceService, Upload
from flcommon.records import from_array
from flcommon.relay import HASH_BYTES, Order, Peer
from flcommon.summand import SUMMAND

log = logging.getLogger(__name__)

#: Calls of children at a time: one for each child and tree.
MAX_CALLS = 512
#: How long a child waits for this site to get its own order.
ORDER_WAIT_S = 10.0
_WATCH_S, _RETRY_S = 0.1, 0.2


class Relay:
    """Listens at `listen`, HOST:PORT, if that is given. Without it the site is a leaf."""

    def __init__(
        self, server: str, name: str, identity: Identity | None, listen: str | None
    ) -> None:
        self.name = name
        #: What tells the server where this site listens.
        self.headers: frames.Headers = []
        self._server, self._identity = server, identity
        self._channels: dict[Peer | None, grpc.Channel] = {}
        self._service = PieceService(partial(connections.check_caller, identity), ORDER_WAIT_S)
        #: Kept for the children that are slower than this site's own task.
        self._download: Download | None = None
        self._upload: Upload | None = None
        self._calls: list[grpc.Future] = []
        self._summands: dict[str, Array] = {}  # the latest only, by task id
        self._listener = self._listen(listen) if listen else None

    def _listen(self, listen: str) -> grpc.Server:
        own = relay_identity(self._identity) if self._identity else None
        handlers = [self._service.handler()]
        listener, port = connections.listen(listen, own, handlers, MAX_CALLS, frames.SILENCE_S)
        self.headers = Peer.headers(port, own.certificate if own else b"")
        return listener

    def close(self) -> None:
        self._end_sum()
        if self._listener:
            self._listener.stop(0).wait()
        for channel in list(self._channels.values()):
            channel.close()

    def channel(self, parent: Peer | None) -> grpc.Channel:
        """One connection to each parent serves all trees, and is kept between transfers."""
        if channel := self._channels.get(parent):
            return channel
        if parent is None:
            channel = connections.dial(self._server, self._identity)
        else:
            identity = self._identity and self._identity.trusting(parent.certificate.encode())
            channel = connections.dial(parent.address, identity, RELAY_NAME)
        return self._channels.setdefault(parent, channel)

    def hang_up(self, parent: Peer | None) -> None:
        """The next call gets a new connection. The old one closes with its last call."""
        self._channels.pop(parent, None)

    def complete(self, task: Message, wanted: Callable[[], bool], stall_s: float) -> None:
        """Fetch a task's relayed arrays, if any, into it. Raises `ValueError` if that fails."""
        self._end_sum()
        if task.metadata.message_type == relay.SUM_TASK:
            return
        self._download = None
        if not (found := Order.find(task.content)):
            return
        key, order = found
        if lack := memory.shortage(2 * order.size_bytes):
            raise WireError(f"the message {lack}")
        head, hashes = (task.content.config_records[key][n] for n in (relay.ARRAYS, relay.HASHES))
        assert isinstance(head, bytes) and isinstance(hashes, bytes)
        record = flower_internals.record_from_bytes(head)
        arrays = list(record.values())
        sizes = wire.restore_shapes(arrays, order.size_bytes)
        download = Download(order)
        self._service.open(download)
        _Fetcher(self, download, hashes).run(wanted, stall_s)
        whole = pieces.cut((piece for (piece,) in download.pieces), sizes)
        for array, parts in zip(arrays, whole, strict=True):
            array.data = b"".join(parts)
        task.content = RecordDict({**task.content, key: record})
        if any(branch.children for branch in order.branches):
            download.fill(array.data for array in arrays)
            self._download = download

    def keep_summand(self, task_id: str, reply: Message) -> Message:
        """The reply without its summand, which stays here until the server asks for it."""
        if not reply.has_content() or SUMMAND not in reply.content:
            return reply
        self._summands = {task_id: reply.content.array_records[SUMMAND][SUMMAND]}
        rest = {name: record for name, record in reply.content.items() if name != SUMMAND}
        return flower_internals.with_content(reply, RecordDict(rest))

    def send_summand(self, task: Message) -> Message:
        """Answer a `SUM_TASK`: with the summand, or with nothing while it goes up the trees."""
        _, order = Order.find(task.content) or ("", None)
        if order is None or (summand := self._summands.get(order.summand_of)) is None:
            raise ValueError("this site holds no such summand")
        if not order.branches:
            return Message(RecordDict({SUMMAND: ArrayRecord({SUMMAND: summand})}), reply_to=task)
        total = from_array(summand).flatten()
        if total.nbytes != order.size_bytes:
            raise ValueError("this site's summand has another size")
        upload = self._upload = Upload(order, total)
        self._service.open(upload)
        for tree, branch in enumerate(order.branches):
            add = self.channel(branch.parent).stream_unary(f"/{pieces.SERVICE}/{pieces.ADD}")
            headers = pieces.headers(self.name, order, tree, branch.start)
            self._calls += [
                add.future(upload.read(tree, branch.start, lambda: True), None, headers)
            ]
        return Message(RecordDict(), reply_to=task)

    def _end_sum(self) -> None:
        """The server sends the next task only when it has the sum, or has given it up."""
        if self._upload:
            self._upload.closed = True
            for call, branch in zip(self._calls, self._upload.order.branches, strict=False):
                if not (call.done() and call.code() is grpc.StatusCode.OK):
                    self.hang_up(branch.parent)
                call.cancel()
        self._upload, self._calls = None, []


class _Fetcher:
    """One download. A thread for each tree fetches from the parent or, failing that, the server."""

    def __init__(self, site: Relay, download: Download, hashes: bytes) -> None:
        self._site, self._download, self._hashes = site, download, hashes
        self._parents = [branch.parent for branch in download.order.branches]
        self._calls: dict[int, grpc.RpcContext] = {}
        self._fault = "the server no longer waits for it"

    def run(self, wanted: Callable[[], bool], stall_s: float) -> None:
        """Wait for all pieces, and end the calls that are overdue."""
        download = self._download
        threads = [
            threading.Thread(target=self._fetch, args=(tree,), daemon=True)
            for tree in range(len(self._parents))
        ]
        for thread in threads:
            thread.start()
        # Steps are counted, so that time in which this site stood still is not.
        elapsed_s, moved_s, progress = 0.0, 0.0, 0
        try:
            while trees := download.unfinished():
                threads[trees[0]].join(_WATCH_S)
                if threads[trees[0]].is_alive():
                    elapsed_s += _WATCH_S
                elif trees[0] in download.unfinished():
                    download.closed = True
                if download.closed or not wanted():
                    raise WireError(f"its download failed: {self._fault}")
                if progress != sum(download.ready):
                    moved_s, progress = elapsed_s, sum(download.ready)
                for tree in trees:
                    if self._parents[tree] is None:
                        late = elapsed_s - moved_s > stall_s
                    else:
                        late = elapsed_s > download.order.due_s(tree, download.ready[tree])
                    if late and (call := self._calls.get(tree)):
                        call.cancel()
                if elapsed_s - moved_s > stall_s:
                    moved_s = elapsed_s
        finally:
            download.closed = True
            for tree in download.unfinished():
                if call := self._calls.get(tree):
                    call.cancel()

    def _fetch(self, tree: int) -> None:
        download = self._download
        while tree in download.unfinished() and not download.closed:
            parent, start = self._parents[tree], download.ready[tree]
            try:
                self._receive(tree, parent)
                continue
            except grpc.RpcError as error:
                code, fault = error.code(), error.details()
            except ValueError as error:
                code, fault = grpc.StatusCode.DATA_LOSS, str(error)
            self._site.hang_up(parent)
            if code is grpc.StatusCode.UNAVAILABLE and download.ready[tree] > start:
                continue  # A connection was reset.
            if parent:
                fault = "it is too slow" if code is grpc.StatusCode.CANCELLED else fault
                log.warning("fetching from the server in place of %s: %s", parent.name, fault)
                self._parents[tree] = None
            elif code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.DATA_LOSS):
                self._fault, download.closed = fault, True
            else:
                time.sleep(_RETRY_S)

    def _receive(self, tree: int, parent: Peer | None) -> None:
        """Take a tree's remaining pieces. Each is checked before any child can have it."""
        download, order = self._download, self._download.order
        start = download.ready[tree]
        fetch = self._site.channel(parent).unary_stream(f"/{pieces.SERVICE}/{pieces.FETCH}")
        headers = pieces.headers(self._site.name, order, tree, start)
        call = self._calls[tree] = fetch(b"", metadata=headers)
        try:
            for piece in range(start, order.branches[tree].stop):
                data = download.unpad(piece, next(call, b""))
                expected = self._hashes[piece * HASH_BYTES : (piece + 1) * HASH_BYTES]
                if hashlib.sha256(data).digest() != expected:
                    raise WireError("a piece does not match the server's hash")
                download.put(tree, data)
        finally:
            call.cancel()
