"""A model of 1 MB that takes no time to train. Run as a module, this is its server."""

import sys
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def step(message, context):
    arrays = ArrayRecord({"w": Array(message.content["arrays"]["w"].numpy() + 1)})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})})
    return Message(content, reply_to=message)


def serve(address, keys, controller, out, method, rounds):
    from flserver import deploy
    from flserver.grids.stream import StreamGrid

    weights = np.random.default_rng(1).random(250_000, np.float32)
    with StreamGrid(f"{address}:9092", Path(keys)) as grid:
        result = deploy.start(
            None,
            grid,
            ArrayRecord({"w": Array(weights)}),
            num_rounds=int(rounds),
            method=method,
            codec="none",
            min_clients=3,
            controller=controller,
            server_address=address,
            out=out,
            evaluate_every=0,
        )
    assert not grid.fallbacks
    np.testing.assert_allclose(np.diff(result.arrays["w"].numpy() - weights), 0, atol=1e-3)


if __name__ == "__main__":
    serve(*sys.argv[1:])
