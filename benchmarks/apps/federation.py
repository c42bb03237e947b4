"""An app made ready for one seed: its sites' training, and the test of a model."""

import itertools
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn import functional

from benchmarks.apps.catalogue import App
from flclient.mod import hybridflow_mod
from flclient.sync import synchronize
from flclient.workloads.app import seeded_call
from flcommon.arrays import Arrays
from flcommon.records import from_record, to_record

TRAIN_SHARE = 0.7


def _arrays(net: nn.Module) -> Arrays:
    return {name: value.numpy().copy() for name, value in net.state_dict().items()}


def _load(net: nn.Module, model: Arrays) -> None:
    net.load_state_dict({name: torch.tensor(array) for name, array in model.items()})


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
        self._net = app.model().eval()
        self.initial = _arrays(self._net)

    def client_app(self, site: int, declares: bool) -> ClientApp:
        """A site with its own model and seeds. It reports no loss for the server to go by."""
        app, net = ClientApp(mods=[hybridflow_mod]), deepcopy(self._net).train()
        rows, calls = torch.tensor(self.shares[site]), itertools.count()

        @app.train()
        def train(message: Message, _: Context) -> Message:
            _load(net, from_record(message.content.array_records["arrays"]))
            with seeded_call(self._seed, site, next(calls)):
                self._fit(net, rows, declares)
            metrics = MetricRecord({"num-examples": len(rows)})
            content = RecordDict({"arrays": to_record(_arrays(net)), "metrics": metrics})
            return Message(content, reply_to=message)

        return app

    def _fit(self, net: nn.Module, rows: torch.Tensor, declares: bool) -> None:
        optimizer = self._app.optimiser([w for w in net.parameters() if w.requires_grad])
        measure = functional.mse_loss if self._regression else functional.cross_entropy

        def loss(batch: torch.Tensor) -> float:
            optimizer.zero_grad()
            value = measure(net(self._inputs[batch]), self._targets[batch])
            value.backward()
            return value.item()

        with synchronize(net, optimizer) if declares else nullcontext():
            for _ in range(self._app.epochs):
                for batch in rows[torch.randperm(len(rows))].split(self._app.batch):
                    optimizer.step(partial(loss, batch))

    @torch.no_grad()
    def score(self, model: Arrays) -> float:
        """Accuracy, or for a regression the share of variance explained."""
        _load(self._net, model)
        outputs, targets = self._net(self._inputs[self._test]), self._targets[self._test]
        if self._regression:
            return float(1 - functional.mse_loss(outputs, targets) / targets.var())
        return float((outputs.argmax(1) == targets).float().mean())
