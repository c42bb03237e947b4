"""The strategy's federated evaluation, beside the next round's training where that is safe."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.records import array_bytes, copy_of, to_record
from flserver.aggregation.stage1 import Stage1, alike_replies
from flserver.aggregation.strategy import BoundedGrid, is_flowers
from flserver.dispatch.channel import Channel
from flserver.dispatch.orders import to_orders
from flserver.errors import RunError
from flserver.results.rows import ALL_SITES, MetricRow, metric_rows, site_source
from flserver.sync.calls import Calls

log = logging.getLogger(__name__)

#: How long a strategy may wait for as many clients as it wants.
SAMPLE_WAIT_S = 10.0


@dataclass
class _OpenRound:
    number: int
    #: The sites that were idle, and so should answer soon.
    expected: set[str]
    picked: set[str]
    answered: set[str] = field(default_factory=set)


class SiteEvaluation:
    """A site gets its evaluation before its next task, as under Flower, and one at a time."""

    def __init__(
        self, grid: Calls, stage1: Stage1, channel: Channel, config: ConfigRecord, every: int
    ) -> None:
        #: What the strategy made of the sites' metrics, by round.
        self.aggregates: dict[int, MetricRecord] = {}
        self.bytes_sent = 0
        self._grid, self._stage1, self._channel = grid, stage1, channel
        self._config, self._every = config, every
        self._open: _OpenRound | None = None
        self._asked: dict[str, tuple[str, int]] = {}  # by message id: the site and the round
        self._unable: set[str] = set()
        self._rows: list[MetricRow] = []
        self._latest: dict[str, Message] = {}
        self._too_few = 0  # The strategy has waited in vain with this many sites.
        strategy = stage1.strategy
        self._aggregate = getattr(strategy, "evaluate_metrics_aggr_fn", None)
        #: Whether code of the user's sees this evaluation, and so may steer the next round by it.
        self.holds_up_training = not (is_flowers(type(strategy)) and is_flowers(self._aggregate))

    def begin(self, number: int, model: Arrays, busy: Callable[[str], bool], last: bool) -> bool:
        """Ask the sites that the strategy picks. Return False if their turn is in a later round."""
        if self._every and number % self._every and not last:
            return False
        if self._every and len(self._grid.sites()) > self._too_few:
            self._ask(number, model, busy, last)
        return True

    def _ask(self, number: int, model: Arrays, busy: Callable[[str], bool], last: bool) -> None:
        record = to_record(model)
        grid = cast(Grid, BoundedGrid(self._grid, SAMPLE_WAIT_S))
        try:
            strategy = self._stage1.strategy
            messages = strategy.configure_evaluate(number, copy_of(record), self._config, grid)
            orders = to_orders(messages, record, self._grid.sites())
        except Exception as error:  # Nothing that goes wrong here is worth the trained model.
            log.warning("round %d: the sites do not evaluate: %r", number, error)
            self._too_few = len(self._grid.sites()) if isinstance(error, RunError) else 0
            return
        skipped = self._unable | self._grid.rounds.paused()
        skipped |= set() if last else {site for site, _ in self._asked.values()}
        contents = {site: order.content() for site, order in orders.items() if site not in skipped}
        coded = [(site, each, key) for site, each in contents.items() if (key := orders[site].key)]
        exact = last or self._grid.rounds.sites_hold_model()
        self._channel.load_to_evaluate(record, model, coded, exact)
        for site, content in contents.items():
            (message_id,) = self._grid.push_messages([orders[site].as_message(content, number)])
            self._asked[message_id] = site, number
            size = array_bytes(*content.array_records.values())
            self.bytes_sent += self._grid.wire_bytes(size)
        self._open = _OpenRound(number, {s for s in contents if not busy(s)}, set(orders))

    def is_complete(self) -> bool:
        """Take the replies that have come, and say whether all that are expected are in."""
        for reply in self._grid.pull_messages(list(self._asked)) if self._asked else ():
            message_id = reply.metadata.reply_to_message_id
            if message_id in self._asked:
                self._take(*self._asked.pop(message_id), reply)
        return not (self._open and self._open.expected)

    def _take(self, site: str, number: int, reply: Message) -> None:
        if reply.has_content():
            self._latest[site] = reply
            self._grid.timing(reply.metadata.reply_to_message_id)
            for metrics in reply.content.metric_records.values():
                self._rows += metric_rows(number, site_source(site), metrics)
        elif flower_internals.lacks_handler(reason := reply.error.reason or ""):
            log.info("%s has no evaluate function, and is not asked again", site)
            self._unable.add(site)
        else:
            log.warning("round %d: %s did not evaluate: %.500s", number, site, reason)
        if self._open and self._open.number == number:
            self._open.expected.discard(site)
            if reply.has_content():
                self._open.answered.add(site)

    def close(self) -> list[MetricRow]:
        """Aggregate the replies so far. Return the new rows, also those of late replies."""
        self.is_complete()
        closed, self._open = self._open, None
        if closed:
            # A busy site counts with its latest reply, or the mean would depend on who answered.
            counted = closed.answered | {site for site, _ in self._asked.values()} & closed.picked
            replies = [reply for site, reply in sorted(self._latest.items()) if site in counted]
            strategy = self._stage1.strategy
            try:
                if replies and is_flowers(strategy.aggregate_evaluate):
                    records = [next(iter(r.content.metric_records.values())) for r in replies]
                    replies = alike_replies(replies, records, self._aggregate)
                metrics = strategy.aggregate_evaluate(closed.number, replies)
            except Exception as error:
                log.warning("round %d: the sites' metrics do not add up: %r", closed.number, error)
                metrics = None
            if metrics is not None:
                self.aggregates[closed.number] = metrics
                self._rows += metric_rows(closed.number, ALL_SITES, metrics)
        rows, self._rows = self._rows, []
        return rows

    def state(self) -> dict[str, Any]:
        return {"bytes_sent": self.bytes_sent}

    def restore(self, state: dict[str, Any]) -> None:
        self.bytes_sent = state.get("bytes_sent", 0)
