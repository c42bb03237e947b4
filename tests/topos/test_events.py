"""Events and traces, from the config to the changes that both backends follow."""

import pytest

from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from mininet_topos import topology
from mininet_topos.config import NetworkConfig
from mininet_topos.events import Timeline, absent


@pytest.fixture
def build(tmp_path):
    """Builds Oslo - Paris - Rome. A `trace` is for Paris to Rome, which is 2 to 3."""

    def build(*events, trace=None, **keys):
        (tmp_path / "net.csv").write_text("source,target,capacity_mbps\nOslo,Paris,8\nParis,Rome,6")
        if trace is not None:
            (tmp_path / "trace.csv").write_text(trace)
            keys["links"] = [{"a": "Paris", "b": "Rome", "trace": tmp_path / "trace.csv"}]
        keys |= {"topology": str(tmp_path / "net.csv"), "events": list(events)}
        return topology.build(validate(NetworkConfig, keys, "file"), seed=1)

    return build


def test_events_in_any_order_are_scaled_and_change_both_directions_unless_each_has_one(build):
    layout = build(
        {"at_s": 30, "link": ["Paris", "Oslo"], "online": True},
        {"at_s": 20, "link": [1, 2], "capacity_mbps": 0},
        {"at_s": 10, "link": ["Oslo", "Paris"], "capacity_mbps": 2},
        {"at_s": 10, "link": ["Paris", "Oslo"], "capacity_mbps": 4},
        scale=0.5,
    )
    timeline = Timeline(layout.changes)
    assert (timeline.due(9.9), timeline.next_s) == ({}, 10)
    assert timeline.due(10) == {(1, 2): 1, (2, 1): 2}
    assert timeline.due(29) == {(1, 2): 0, (2, 1): 0}
    assert timeline.due(30) == {(1, 2): 1, (2, 1): 2}
    assert layout.links[1, 2].capacity_mbps == 4


def test_a_trace_sets_a_links_capacity_from_its_first_row_on(build):
    layout = build(trace="time_s;capacity_mbps\n0;3\n1,5;0\n2;9\n3;9\n")
    assert layout.links[3, 2].capacity_mbps == 3
    assert [(at_s, mbps) for at_s, link, mbps in layout.changes if link == (3, 2)] == [
        (1.5, 0),
        (2, 9),
    ]


def test_churn(build):
    layout = build(*({"at_s": at_s, "client": "C2", "online": at_s == 9} for at_s in (9, 4)))
    assert [absent(layout.churn, at_s) for at_s in (3, 4, 9)] == [set(), {"c2"}, set()]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([{}], "either a link or a client"),
        ([{"link": [1, 2]}], "either capacity_mbps or online"),
        ([{"client": "c1", "capacity_mbps": 0}], "needs online"),
        ([{"client": "c4", "online": False}], "events.0: no client 'c4'; they are c1 to c3"),
        ([{"link": ["Oslo", "Rome"], "online": False}], "events.0: .* no link Oslo-Rome"),
        ([{"link": [1, 2], "capacity_mbps": n} for n in (1, 2)], "events.1: another event"),
        ([{"link": [3, 2], "capacity_mbps": 1}], "follows a trace"),
    ],
)
def test_a_bad_event_is_named(build, events, message):
    with pytest.raises(InputError, match=message):
        build(*({"at_s": 1} | event for event in events), trace="time_s,capacity_mbps\n0,1")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,1\n0,2", "line 3: time_s must rise"),
        ("1700000000,1", "line 2: .*must begin at 0"),
        ("0,fast", "line 2: should be a number"),
        ("", "no capacity above 0"),
    ],
)
def test_a_bad_trace_is_named(build, rows, message):
    with pytest.raises(InputError, match=rf"trace\.csv: .*{message}"):
        build(trace=f"time_s,capacity_mbps\n{rows}")
