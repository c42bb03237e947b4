"""How a background rate varies about its mean. Rates are in percent of the link's capacity."""

import itertools
import math
from collections.abc import Callable, Iterator

from numpy.random import Generator

from mininet_topos.config import BackgroundConfig

Steps = Iterator[tuple[float, float]]
"""Endless pairs of a start time in seconds, rising from 0, and the rate that holds from then."""

SINE_STEPS = 20


def poisson(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """Whole percents from a Poisson law: SmartFLow's recipe."""
    return _redrawn(lambda: rng.poisson(mean), config, rng)


def fleet(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """Poisson rates, each held for two to four thirds of `period_s`: FLEET's 5 to 10 s."""
    start_s = 0.0
    while True:
        yield start_s, float(rng.poisson(mean))
        start_s += config.period_s * rng.uniform(2 / 3, 4 / 3)


def uniform(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """Any rate within `spread` of the mean."""
    return _redrawn(lambda: mean * (1 + config.spread * rng.uniform(-1, 1)), config, rng)


def normal(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """A normal law whose standard deviation is `spread` times the mean."""
    return _redrawn(lambda: rng.normal(mean, config.spread * mean), config, rng)


def exponential(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """Mostly light load, with rare heavy spells."""
    return _redrawn(lambda: rng.exponential(mean), config, rng)


def sine(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """A sine wave in `SINE_STEPS` steps a period, at a phase of the link's own."""
    phase = rng.random()
    for index in itertools.count():
        turns = index / SINE_STEPS
        swing = math.sin(math.tau * (turns + phase))
        yield turns * config.period_s, mean * (1 + config.spread * swing)


def step(mean: float, config: BackgroundConfig, rng: Generator) -> Steps:
    """A square wave, at a phase of the link's own."""
    phase, sign = rng.random(), int(rng.choice([-1, 1]))
    for index in itertools.count():
        start_s = max(0.0, index - phase) * config.period_s / 2
        yield start_s, mean * (1 + config.spread * sign * (-1) ** index)


def _redrawn(draw: Callable[[], float], config: BackgroundConfig, rng: Generator) -> Steps:
    """Hold each draw for a Poisson number of seconds, at least one."""
    start_s = 0.0
    while True:
        yield start_s, float(draw())
        start_s += max(1, int(rng.poisson(config.period_s)))
