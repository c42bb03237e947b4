"""Small Flower apps on a fixed grid, trained by stock Flower and by `deploy.start`."""

from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flclient.mod import hybridflow_mod
from flcommon.records import from_record, to_record
from flserver import deploy
from netsim.fixed_grid import FixedGrid, FixedSite

WAYS = ("own", "none")


def site_app(site, fit, evaluate=None, action="default"):
    """`fit(site, model, config)` gives a model and metrics, and `evaluate` metrics alone."""
    app = ClientApp(mods=[hybridflow_mod])

    def arguments(message):
        model = {name: array.numpy() for name, array in message.content["arrays"].items()}
        return site, model, message.content["config"]

    @app.train(action)
    def train(message, _):
        model, metrics = fit(*arguments(message))
        metrics = MetricRecord({"num-examples": 1} | metrics)
        return Message(
            RecordDict({"arrays": to_record(model), "metrics": metrics}), reply_to=message
        )

    def score(message, _):
        metrics = MetricRecord({"num-examples": 1} | evaluate(*arguments(message)))
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    if evaluate:
        app.evaluate()(score)
    return app


def grid_of(fit, seconds, bytes_per_s=1e12, **more):
    """A site for each compute time."""
    apps = [site_app(site, fit, **more) for site in range(len(seconds))]
    return FixedGrid([FixedSite(app, s, bytes_per_s) for app, s in zip(apps, seconds, strict=True)])


def start(way, grid, model, rounds, strategy=FedAvg, **options):
    if way == "stock":
        return strategy().start(grid, to_record(model), rounds, **options)
    own = strategy() if way == "own" else None
    return deploy.start(own, grid, to_record(model), rounds, **options)


def trained(*arguments, **options):
    return from_record(start(*arguments, **options).arrays)
