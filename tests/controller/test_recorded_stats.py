"""The controller against the bytes of a real Open vSwitch; `recordings/record.py` makes them."""

import gzip
import json
from pathlib import Path

import pytest
from os_ken.ofproto import ofproto_parser

from controller.openflow import messages, rules
from tests.support.switch_model import Network

FILE = Path(__file__).parent / "recordings/stats.json.gz"
RECORDING = json.loads(gzip.decompress(FILE.read_bytes()))
POLLS, MBPS = RECORDING["polls"], RECORDING["mbps"]
BACKGROUND_MBPS = MBPS["tcp"] + MBPS["udp"]


def parse(part, xid=0):
    data = messages.numbered(bytes.fromhex(part), xid)
    return ofproto_parser.msg(messages.PROTOCOL, *ofproto_parser.header(data), data)


class Replay(Network):
    """Switch 2 answers with the recorded poll, but drops the last part of the `cut_short` ones."""

    def __init__(self, cut_short=()):
        super().__init__([(1, 2)], {}, capacity_mbps=10)
        self._index, self._cut_short = 0, cut_short

    def report(self, dpid, xid, body):
        kinds = {messages.PORT_STATS[8:]: "ports", messages.flow_stats(rules.COUNT)[8:]: "flows"}
        if dpid != 2 or body not in kinds:
            super().report(dpid, xid, body)
            return
        parts = POLLS[self._index][kinds[body]]
        for part in parts[:-1] if self._index in self._cut_short else parts:
            self.tell(dpid, parse(part, xid))

    def states(self):
        """The link's state after each recorded second."""
        self.start(settle_s=0)
        for self._index in range(len(POLLS)):
            self.run(1)
            yield self.links().get((1, 2))


def last_of(phase):
    return max(index for index, poll in enumerate(POLLS) if poll["phase"] == phase)


@pytest.fixture(scope="module")
def states():
    return list(Replay().states())


def test_the_recording_has_a_multipart_reply_and_a_counter_reset():
    assert max(len(poll["flows"]) for poll in POLLS) > 1
    before, after = (
        next(port.rx_bytes for port in parse(POLLS[index]["ports"][0]).body if port.port_no == 1)
        for index in (last_of("multipart"), last_of("multipart") + 1)
    )
    assert after < before


@pytest.mark.parametrize("phase", ["background", "with training", "multipart", "reset"])
def test_the_background_is_measured_as_it_was_sent(states, phase):
    link = states[last_of(phase) - 1]
    assert link["used_mbps"] == pytest.approx(BACKGROUND_MBPS, rel=0.1)
    assert link["tcp_mbps"] == pytest.approx(MBPS["tcp"], rel=0.15)
    assert link["flows"] == 2


def test_a_reset_is_never_read_as_a_burst(states):
    assert max(link["used_mbps"] for link in states) < 1.3 * BACKGROUND_MBPS


def test_a_reply_that_never_ends_is_not_used_and_polling_resumes():
    first = last_of("with training") + 1
    states = list(Replay(cut_short=[first]).states())
    assert states[first]["used_mbps"] == states[first - 1]["used_mbps"]
    assert states[-1]["used_mbps"] == pytest.approx(BACKGROUND_MBPS, rel=0.15)
