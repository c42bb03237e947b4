"""Synchronous rounds. These methods differ only in their strategy and in how they are routed."""

from flserver.config import StrategyConfig
from flserver.methods.composed import Composed


class FedAvg(Composed):
    """FedAvg (McMahan et al., 2017), on the same paths as SmartFLow."""


class SmartFlow(Composed):
    """SmartFLow (Abu Hamdan et al., 2026): wait for everyone, on greedy EffScore paths."""

    strategy = StrategyConfig(name="FedAvgM", args={"server_momentum": 0.9})


class SmartFlowCpSat(SmartFlow):
    scheduler = "cpsat"


class Shortest(SmartFlow):
    scheduler = "shortest"


class FreeCapacity(SmartFlow):
    scheduler = "freecap"
