"""Starting or resuming a run while `network.events` keep some clients away."""

from mininet_topos.events import absent
from mininet_topos.topology import Layout
from netsim.outages import outages
from testbed.config import Experiment


def without_waiting(config: Experiment, layout: Layout, start_s: float) -> Experiment:
    """`config` for a server that begins with the clients that are there at `start_s`."""
    away = absent(layout.churn, start_s) | absent(outages(layout), start_s)
    count = max(len(layout.clients) - len(away), 1)
    if count >= config.training.min_clients:
        return config
    key = "training.min_clients"
    derived = config.derived | ({key: {"value": count}} if key in config.derived else {})
    training = config.training.model_copy(update={"min_clients": count})
    return config.model_copy(update={"training": training, "derived": derived})
