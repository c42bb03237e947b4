"""Trains with HybridFLow's own step, and leaves a folder that `from_pretrained` loads."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flserver import deploy
from language_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    result = deploy.start(
        None,
        grid=grid,
        initial_arrays=task.get_arrays(task.load_model(config)),
        num_rounds=int(config["num-server-rounds"]),
        evaluate_every=0,
        min_clients=int(config["min-clients"]),
        fraction_train=float(config["fraction-train"]),
        out=str(config["out"]),
    )
    model = task.load_model(config)
    task.set_arrays(model, result.arrays)
    task.save(model, config)
