"""What the server tells the controller, and when it leaves it alone."""

from unittest.mock import Mock

import pytest

from flserver.planning.controller_link import ControllerLink
from flserver.results.rows import TaskRow
from sdn_protocol.client import ControllerError, NoReplyError
from sdn_protocol.messages import EstimateReply

ASKED = {"clients": {"a": "10.0.0.2"}, "model_bytes": 10}


def after_a_task(s2c_s, c2s_s, error=None):
    controller = Mock()
    controller.estimate.return_value = EstimateReply(round=1, estimates={"a": (1, 1)}, paths={})
    controller.report.side_effect = error
    advisor = ControllerLink(controller, "10.0.0.1", lambda: 100.0)
    advisor.estimate(1, **ASKED)
    measured = {"s2c_s": s2c_s, "c2s_s": c2s_s, "s2c_bytes": 10, "c2s_bytes": 5}
    advisor.report([TaskRow(1, "a", "sync", None, None, None, start_s=0, **measured)])
    return advisor, [call.args[0] for call in controller.report.call_args_list]


@pytest.mark.parametrize(("error", "asks_again"), [(ControllerError, True), (NoReplyError, False)])
def test_only_a_controller_that_gave_no_reply_is_left_alone(error, asks_again):
    advisor, _ = after_a_task(1.0, 2.0, error)
    assert (advisor.estimate(2, **ASKED) is not None) == asks_again


@pytest.mark.parametrize(
    ("times", "told"), [((0.0, 9.0), [(0, 9)]), ((3.0, None), [(3, 0)]), ((0.0, None), [])]
)
def test_one_timed_direction_is_reported(times, told):
    _, reports = after_a_task(*times)
    assert [(r.measurements["a"], r.sizes["a"]) for r in reports] == [(t, (10, 5)) for t in told]
