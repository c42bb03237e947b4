"""Processes for fault tests: `python -m tests.support.parties server|controller ...`."""

import ctypes
import os
import sys
import time

import numpy as np
import zmq
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flserver import deploy
from flserver.grids.stream import StreamGrid

ESTIMATE_S = 0.125

app = ClientApp()


@app.train()
def step(message, context):
    """Add 1 to the model, or NaN in as many first tasks as the node config's `spoiled` says.

    In its second task, send this process the node config's `signal`, or hold the GIL for `hog_s`.
    """
    seen = context.state.setdefault("seen", MetricRecord({"tasks": 0}))
    seen["tasks"] += 1
    if seen["tasks"] == 2 and "signal" in context.node_config:
        os.kill(os.getpid(), context.node_config["signal"])
    if seen["tasks"] == 2 and "hog_s" in context.node_config:
        ctypes.PyDLL(None).sleep(context.node_config["hog_s"])
    time.sleep(0.05)
    change = np.nan if seen["tasks"] <= context.node_config.get("spoiled", 0) else 1
    arrays = ArrayRecord({"w": Array(message.content["arrays"]["w"].numpy() + change)})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})})
    return Message(content, reply_to=message)


def zeros():
    return ArrayRecord({"w": Array(np.zeros(1000, np.float32))})


def train_in_step(grid, method, rounds, **settings):
    """Two clients and one codec in every round, so that no time changes the result."""
    options = {"split": False} if method == "tuned" else {}
    settings |= {"method": method, "min_clients": 2, "options": options, "codec": "none"}
    return deploy.start(None, grid, zeros(), rounds, **settings)


def server(listen, out, method, rounds, how):
    with StreamGrid(listen) as grid:
        train_in_step(grid, method, int(rounds), out=out, resume=how == "resume")


def controller(endpoint):
    """An endpoint that speaks the protocol and gives every transfer the same estimate."""
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(endpoint)
    while True:
        request, reply = socket.recv_json(), {"ok": True}
        if request["type"] == "snapshot":
            reply |= {"links": [], "hosts": {}}
        if request["type"] == "estimate":
            reply |= {
                "round": request["round"],
                "estimates": {client: [ESTIMATE_S] * 2 for client in request["clients"]},
                "paths": {client: {"s2c": [1], "c2s": [1]} for client in request["clients"]},
                "unreachable": [],
            }
        socket.send_json(reply)


if __name__ == "__main__":
    {"server": server, "controller": controller}[sys.argv[1]](*sys.argv[2:])
