"""Small clients for a `StreamGrid`: stock ones, one that speaks raw frames, and a slow link."""

import contextlib
import itertools
import math
import os
import queue
import socket
import struct
import threading
import time
import uuid
from concurrent.futures import Future

import grpc
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flclient import stream
from flcommon import frames, padding, wire
from flcommon.wire import Step

PATIENCE_S = 60
#: Below the range from which the kernel gives out ports, so that nothing takes one in the meantime.
_PORTS = itertools.count(20_000 + os.getpid() % 100 * 100)

app = ClientApp()


@app.train()
def add_one(message, context):
    """Add 1 to every array, sleep or fail as told, and count this site's tasks."""
    config = message.content["config"]
    time.sleep(config.get("sleep", 0))
    if "fail" in config:
        raise RuntimeError(config["fail"])
    seen = context.state.setdefault("seen", MetricRecord({"tasks": 0}))
    seen["tasks"] += 1
    arrays = {key: Array(a.numpy() + 1) for key, a in message.content["arrays"].items()}
    metrics = MetricRecord({"num-examples": 1, "tasks": seen["tasks"]})
    content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
    return Message(content, reply_to=message)


class HeldApp:
    """`app`, which starts a task and then waits for `release`."""

    def __init__(self):
        self.started, self.release = threading.Event(), threading.Event()

    def __call__(self, message, context):
        self.started.set()
        self.release.wait(PATIENCE_S)
        return app(message, context)


def model(floats=4, tensors=1):
    return ArrayRecord(
        {f"w{i}": Array(np.full(floats // tensors, i, np.float32)) for i in range(tensors)}
    )


def task(node_id, arrays=None, **config):
    content = RecordDict({"arrays": arrays or model(), "config": ConfigRecord(config)})
    return Message(content, node_id, "train")


def until(condition, what="the condition"):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return value


def node_of(grid, name):
    """The node id of a site, once it is listed."""
    return until(lambda: [n for n, site in grid.sites().items() if site.name == name], name)[0]


def reply_to(grid, task_id):
    return until(lambda: grid.pull_messages([task_id]), "a reply")[0]


def exchange(grid, message):
    """Push one task and wait for its reply."""
    return reply_to(grid, grid.push_messages([message])[0])


@contextlib.contextmanager
def padded(ratio):
    padding.set_ratio(ratio)
    try:
        yield
    finally:
        padding.set_ratio(1)


def free_port():
    """A port for a server that starts later. No two calls give the same."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            break
    return port


def serve(address, name, client_app=app, **options):
    """Run a client in a thread. The future tells how it ended."""
    ended = Future()

    def run():
        try:
            ended.set_result(stream.serve(client_app, address, name, {}, **options))
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return ended


class RawClient:
    """A client that sends whatever frames a test gives it, and nothing else."""

    def __init__(self, address, name, credentials=None):
        self._frames = queue.SimpleQueue()
        options = [("grpc.enable_http_proxy", 0)]
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        join = self._channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        headers = [(frames.NAME_HEADER, name), (frames.SESSION_HEADER, uuid.uuid4().hex)]
        self.call = join(iter(self._frames.get, None), metadata=headers, timeout=PATIENCE_S)

    def send(self, *data):
        for frame in data:
            self._frames.put(frame)

    def close(self, goodbye=True):
        self.send(*[frames.goodbye("it was stopped")] * goodbye, None)
        with contextlib.suppress(grpc.RpcError):
            while goodbye and next(self.call, None):
                pass
        self._channel.close()


def answer_bytes(task_id, message):
    """All that an honest client sends for one task: three notices, then the reply."""
    steps = [wire.notice(step, task_id) for step in (Step.RECEIVED, Step.STARTED, Step.COMPUTED)]
    return [b"".join(filter(len, parts)) for parts in (*steps, wire.encode(task_id, message))]


def answer_frames(task_id, message):
    start = bytes([frames.Kind.DATA]) + frames.POSITION.pack(0)
    return [start + data for data in answer_bytes(task_id, message)]


class Link:
    """A TCP relay on loopback that counts bytes, can be slow, and can reset its connections."""

    def __init__(
        self, target, up_bytes_per_s=1e12, down_bytes_per_s=1e12, port=0, far_socket=socket.socket
    ):
        host, far_port = target.split(":")
        self._target, self._far_socket = (host, int(far_port)), far_socket
        self._rates = {"up": up_bytes_per_s, "down": down_bytes_per_s}
        self._listener = socket.create_server(("127.0.0.1", port))
        self._sockets = []
        self._frozen = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.resets = 0
        #: While true, new connections are closed at once.
        self.down = False
        self.bytes = {"up": 0, "down": 0}
        #: Once so many bytes have passed, the rest is swallowed.
        self.limits = {"up": math.inf, "down": math.inf}
        threading.Thread(target=self._accept, daemon=True).start()

    def freeze(self):
        """Swallow everything on the present connections, without closing them."""
        self._frozen += self._sockets

    def reset(self):
        """End the present connections with a TCP reset, and lose what is under way."""
        ends, self._sockets = self._sockets, []
        self._frozen += ends
        for end in ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # This wakes its pump, and sends nothing.
            end.close()
        self.resets += bool(ends)

    def close(self):
        for end in [self._listener, *self._sockets]:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = self._far_socket()
                if self.down or far.connect_ex(self._target):
                    near.close()
                    far.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(2**14):
                time.sleep(len(data) / self._rates[direction])
                if self.bytes[direction] >= self.limits[direction]:
                    self._frozen.append(source)
                if source not in self._frozen:
                    self.bytes[direction] += len(data)
                    sink.sendall(data)
            if source not in self._frozen:
                sink.shutdown(socket.SHUT_WR)
