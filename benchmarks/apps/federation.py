"""An app made ready for one seed: its sites' training, and the test of a model."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.apps.catalogue import App
from flcommon.arrays import Arrays

TRAIN_SHARE = 0.7


class Federation:
    def __init__(self, app: App, seed: int) -> None:
        torch.set_num_threads(1)
        self._app, self._seed = app, seed
        self._inputs, self._targets = app.load()
        rng = np.random.default_rng(seed)
        rows = rng.permutation(len(self._targets))
        train, self._test = np.split(rows, [int(TRAIN_SHARE * len(rows))])
        self.shares = [train[own] for own in app.deal(self._targets[train].numpy(), rng)]
        self._regression = self._targets.is_floating_point()
        torch.manual_seed(seed)
        self._net = app.model()
        self.initial = self._arrays()
        self._streams = [self._batches(site) for site in range(len(self.shares))]
        self._optimisers: dict[int, torch.optim.Optimizer] = {}

    def _arrays(self) -> Arrays:
        return {name: value.numpy().copy() for name, value in self._net.state_dict().items()}

    def _load(self, model: Arrays, training: bool) -> None:
        self._net.load_state_dict({name: torch.tensor(array) for name, array in model.items()})
        self._net.train(training)

    def _descend(self, optimiser: torch.optim.Optimizer, rows: torch.Tensor) -> None:
        def loss() -> float:
            optimiser.zero_grad()
            measure = functional.mse_loss if self._regression else functional.cross_entropy
            value = measure(self._net(self._inputs[rows]), self._targets[rows])
            value.backward()
            return value.item()

        optimiser.step(loss)

    def steps(self, site: int, config: Mapping[str, Any]) -> int:
        """The steps that a task takes."""
        whole = self._app.epochs * math.ceil(len(self.shares[site]) / self._app.batch)
        return config.get("local-steps", whole) if self._app.takes_steps else whole

    def _batches(self, site: int) -> Iterator[torch.Tensor]:
        rows = torch.tensor(self.shares[site])
        while True:
            yield from rows[torch.randperm(len(rows))].split(self._app.batch)

    def fit(self, site: int, model: Arrays, config: Mapping[str, Any]) -> Arrays:
        """A site's training. It reports no loss, which leaves the server least to go by."""
        self._load(model, training=True)
        torch.manual_seed(hash((self._seed, site, config["server-round"])))
        if not (config.get("keep-momentum") and self._app.keeps_state and site in self._optimisers):
            weights = [weight for weight in self._net.parameters() if weight.requires_grad]
            self._optimisers[site] = self._app.optimiser(weights)
        for batch in islice(self._streams[site], self.steps(site, config)):
            self._descend(self._optimisers[site], batch)
        return self._arrays()

    @torch.no_grad()
    def score(self, model: Arrays) -> float:
        """Accuracy, or for a regression the share of variance explained."""
        self._load(model, training=False)
        outputs, targets = self._net(self._inputs[self._test]), self._targets[self._test]
        if self._regression:
            return float(1 - functional.mse_loss(outputs, targets) / targets.var())
        return float((outputs.argmax(1) == targets).float().mean())
