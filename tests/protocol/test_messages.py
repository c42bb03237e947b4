"""The messages, as the documented JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridflow_utils.errors import InputError
from sdn_protocol import messages
from sdn_protocol.messages import EstimateRequest, PlanInput, Snapshot, parse_request

ESTIMATE = {
    "type": "estimate",
    "round": 3,
    "model_bytes": 14200000,
    "server": "10.0.0.1",
    "clients": {"a": "10.0.0.2", "b": "10.0.0.3"},
}


def parse(request):
    return parse_request(json.dumps(request).encode())


def test_the_three_requests_parse():
    assert parse(ESTIMATE).model_dump(exclude_unset=True) == ESTIMATE
    report = parse({"type": "report", "round": 3, "measurements": {"a": [4.4, 3]}})
    assert report.measurements == {"a": (4.4, 3.0)}
    assert parse({"type": "snapshot"}).type == "snapshot"


def test_a_size_may_be_written_as_a_whole_float():
    assert parse({**ESTIMATE, "model_bytes": 14.2e6}).model_bytes == 14_200_000


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"type": "estimat"}, "estimat"),
        ({"model_bytes": 0}, "model_bytes"),
        ({"model_bytes": 1.5}, "model_bytes"),
        ({"model_bytes": "9"}, "model_bytes"),
        ({"round": True}, "round"),
        ({"server": "10.0.0"}, "server"),
        ({"clients": {"a": "255.255.255.255"}}, "clients.a"),
        ({"busy": ["z"]}, "'z'"),
        ({"compute_s": {"a": float("inf")}}, "compute_s.a"),
        ({"rounds": 1}, "rounds"),
        ({"clients": {str(n): "10.0.0.2" for n in range(messages.MAX_CLIENTS + 1)}}, "10000"),
        ({"server": " " * messages.MAX_REQUEST_BYTES}, "at most"),
    ],
)
def test_an_error_names_its_cause(change, named):
    with pytest.raises(InputError, match=named):
        parse({**ESTIMATE, **change})


@given(st.dictionaries(st.text(min_size=1, max_size=128), st.just("10.0.0.2")))
def test_any_client_names_survive_the_wire(clients):
    request = EstimateRequest(**{**ESTIMATE, "clients": clients})
    assert parse_request(request.model_dump_json().encode()) == request


def test_a_plan_file_is_a_snapshot_and_a_request():
    link = {"src": 1, "dst": 2, "capacity_mbps": 100, "used_mbps": 20.5}
    keys = {key: ESTIMATE[key] for key in ("model_bytes", "server", "clients")}
    plan = PlanInput(links=[link], hosts={"10.0.0.1": 1}, **keys)
    assert isinstance(plan, Snapshot) and isinstance(plan, EstimateRequest)
    assert plan.links[0].tcp_mbps == 0


@pytest.mark.parametrize(
    ("switches", "cause"), [(2_001, "2,001 switches"), (90_000, "179,998 ent")]
)
def test_a_plan_file_with_too_many_switches_is_refused(switches, cause):
    ends = [way for n in range(1, switches) for way in ((n, n + 1), (n + 1, n))]
    links = [{"src": src, "dst": dst, "capacity_mbps": 100} for src, dst in ends]
    with pytest.raises(ValueError, match=cause):
        PlanInput(links=links, hosts={}, model_bytes=1, server="10.0.0.1", clients={})
