import pytest

from testbed.config import load


@pytest.mark.parametrize("name", ["e1", "e2", "e3"])
def test_a_medium_scenario_has_the_small_ones_network_and_the_papers_training(name):
    full, medium, small = (load(name + size) for size in ("", "-medium", "-small"))
    stated = {"capacity_mbps": 100, "latency_ms": 2}
    assert medium.network == small.network.model_copy(update=stated)
    assert (medium.client, medium.data) == (full.client, full.data)
    assert medium.model.wire_bytes == small.model.wire_bytes


def test_the_large_scenario_differs_only_in_its_payload():
    assert load("e3-large") == load("e3-medium", ["model.wire_bytes=4e8"])
