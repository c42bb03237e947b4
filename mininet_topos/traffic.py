"""The background rates of a run, as plain data that both backends follow."""

import itertools

import numpy as np

from hybridflow_utils.settings import resolve
from mininet_topos.config import LAWS, BackgroundConfig, NetworkConfig
from mininet_topos.laws import Steps
from mininet_topos.topology import Layout


def schedule(config: NetworkConfig, layout: Layout, seed: int) -> dict[tuple[int, int], Steps]:
    """Give each directed link its endless `(start_s, rate_mbps)` steps.

    Each link draws from a generator of its own, so its rates do not depend on how far the others
    are read, nor on anything that the training does.
    """
    background = config.background
    if background.protocol == "none":
        return {link: ((hour * 3600.0, 0.0) for hour in itertools.count()) for link in layout.load}
    law = resolve(background.law, LAWS, "law")
    rates = {}
    for link, mean_mbps in layout.load.items():
        capacity_mbps = layout.links[link].capacity_mbps
        rng = np.random.default_rng([seed, *link])
        percents = law(round(100 * mean_mbps / capacity_mbps, 9), background, rng)
        rates[link] = _in_mbps(percents, capacity_mbps, background)
    return rates


def _in_mbps(percents: Steps, capacity_mbps: float, config: BackgroundConfig) -> Steps:
    for start_s, percent in percents:
        yield start_s, capacity_mbps * min(max(percent / 100, config.min_share), config.max_share)
