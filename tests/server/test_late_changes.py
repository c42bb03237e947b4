"""How `tuned` merges an update that comes late, against values worked out by hand."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from flserver.aggregation.strategy import Stage1
from flserver.methods.base import Round
from flserver.methods.tuned import Tuned, TunedOptions, rebased
from flserver.update import Update


def model(*values):
    return {"w": np.array(values, np.float32)}


@pytest.mark.parametrize(
    ("moved_to", "rest"),
    [
        ((0, 0), (2, 1)),
        ((4, 0), (0, 1)),  # past where the client went
        ((1, 0), (1, 1)),  # half of the way
        ((-1, 0), (2, 1)),  # the other way
    ],
)
def test_what_the_model_has_done_since_is_not_done_again(moved_to, rest):
    late = Update("a", base=model(0, 0), change=model(2, 1), examples=1, staleness=1)
    assert rebased(late, model(*moved_to)).model()["w"] == pytest.approx(np.add(moved_to, rest))


@pytest.mark.parametrize(("staleness", "counts"), [(0, 1), (1, 2**0.5), (3, 2), (50, 2)])
def test_a_slow_client_counts_more_but_at_most_twice(staleness, counts):
    plain = TunedOptions(rate=1, momentum=0, whiten=False)
    method = Tuned(model(0, 0), plain, Stage1(FedAvg()))
    method.receive(Update("fresh", method.model, model(1, 0), 10), Round(1))
    method.receive(Update("slow", method.model, model(0, 1), 10, staleness), Round(1))
    method.merge()
    assert method.model["w"] == pytest.approx(np.array([1, counts]) / (1 + counts))
