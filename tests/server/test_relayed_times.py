"""What the controller is told of an exchange on its trees."""

import pytest

from flserver.grids.base import Route
from flserver.planning.relaying import Relayed
from flserver.results.rows import TaskRow


@pytest.mark.parametrize(
    ("seconds", "size", "told"),
    [(2.0, 100, 2.0), (3.0, 800, 1.5), (9.0, 100, 1.5)],
    ids=["the slowest", "fetched the whole model", "stalled"],
)
def test_one_sites_own_trouble_is_not_blamed_on_the_trees(seconds, size, told):
    downloads = {"a": (1.0, 100), "b": (1.5, 100), "odd": (seconds, size)}
    tasks = [
        TaskRow(1, site, "sync", None, None, None, s2c_s=s2c_s, s2c_bytes=s2c_bytes)
        for site, (s2c_s, s2c_bytes) in downloads.items()
    ]
    assert Relayed(Route([], 1.0), members=downloads).measured_s(tasks) == (told, 0.0)
