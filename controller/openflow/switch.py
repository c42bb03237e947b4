"""One connected switch: what has been sent to it, and what it has confirmed."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from controller.openflow import messages
from controller.openflow.messages import Rule, ofp

MAX_REPLY_ENTRIES = 200_000

Outbox = defaultdict[int, list[bytes]]


class Switch:
    """Keeps a switch's lasting rules equal to the wanted ones by sending only the difference.

    Rules come in named groups that are replaced as a whole. `leftovers` are the cookies found in
    the switch when it connected: a wanted rule among them is taken over without being sent again.
    """

    def __init__(self, dpid: int, outbox: Outbox) -> None:
        self.dpid = dpid
        self.leftovers: set[int] = set()
        self.lacks: set[str] = set()  # the features whose trial it refused
        self._trials: dict[int, str] = {}  # by xid
        self._outbox = outbox
        self._xid = 0
        self._groups: defaultdict[str, dict[int, Rule]] = defaultdict(dict)
        self._unconfirmed: dict[int, int] = {}  # cookie: xid
        self._barriers: set[int] = set()
        self._parts: dict[int, list[Any]] = {}
        self._echo: tuple[int, float] | None = None
        self._round_trips_s: deque[float] = deque(maxlen=5)

    def send(self, message: bytes) -> int:
        """Queue a message and return its transaction id."""
        self._xid = self._xid % ofp.MAX_XID + 1
        self._outbox[self.dpid].append(messages.numbered(message, self._xid))
        return self._xid

    def rule_count(self) -> int:
        """How many lasting rules the switch has been given."""
        return sum(map(len, self._groups.values()))

    def put(self, group: str, rules: Iterable[Rule]) -> None:
        """Make `rules` the whole of `group`, adding before deleting."""
        old, new = self._groups[group], {rule.cookie: rule for rule in rules}
        if old.keys() == new.keys():
            return
        for cookie, rule in new.items():
            if cookie in self.leftovers:
                self.leftovers.remove(cookie)
            elif cookie not in old:
                self._unconfirmed[cookie] = self.send(rule.message)
        for cookie in old.keys() - new.keys():
            self.send(messages.delete(cookie))
        self._groups[group] = new
        self._barriers.add(self.send(messages.BARRIER))

    def sweep(self) -> None:
        """Delete the leftovers that no group has taken over."""
        while self.leftovers:
            self.send(messages.delete(self.leftovers.pop()))

    def holds(self, group: str, rule: Rule) -> bool:
        """Whether the switch has confirmed `rule` and still has it."""
        return rule.cookie in self._groups[group] and rule.cookie not in self._unconfirmed

    @property
    def settled(self) -> bool:
        """Whether every rule sent has been confirmed or refused."""
        return not self._unconfirmed

    def barrier_passed(self, xid: int) -> None:
        """Confirm the rules sent before a barrier: any refusal would have come first."""
        if xid in self._barriers:
            self._barriers = {other for other in self._barriers if not _no_later(other, xid)}
            self._unconfirmed = {
                cookie: sent
                for cookie, sent in self._unconfirmed.items()
                if not _no_later(sent, xid)
            }

    def try_features(self, trials: Mapping[str, Rule]) -> None:
        """Add and delete a rule for each feature, to see which ones the switch refuses."""
        self._trials = {self.send(rule.message): feature for feature, rule in trials.items()}
        self.send(messages.BARRIER)
        for rule in trials.values():
            self.send(messages.delete(rule.cookie))

    def failed_trial(self, xid: int) -> str | None:
        """Note an error reply, and name the feature if it is about a trial."""
        if feature := self._trials.pop(xid, None):
            self.lacks.add(feature)
        return feature

    def refused(self, xid: int) -> bool:
        """Note an error reply, and say whether it cost a wanted rule."""
        cookie = next((cookie for cookie, sent in self._unconfirmed.items() if sent == xid), None)
        if cookie is None:
            return False
        del self._unconfirmed[cookie]
        return any(group.pop(cookie, None) for group in self._groups.values())

    def removed(self, cookie: int) -> None:
        """Send a deleted rule again if it is wanted.

        The notice may be a late one of our own delete, so it does not show that the rule is gone.
        """
        self.leftovers.discard(cookie)
        for group in self._groups.values():
            if rule := group.get(cookie):
                self._unconfirmed[cookie] = self.send(rule.message)
                self._barriers.add(self.send(messages.BARRIER))

    def ask(self, request: bytes) -> int:
        """Send a multipart request, and return the id that its reply will have."""
        xid = self.send(request)
        self._parts[xid] = []
        return xid

    def abandon_requests(self) -> None:
        """Ignore the replies to all requests so far."""
        self._parts.clear()

    def gather(self, part: Any) -> list[Any] | None:
        """Take one part of a multipart reply; with the last, return all the entries."""
        entries = self._parts.get(part.xid)
        if entries is None or len(entries) > MAX_REPLY_ENTRIES:
            return None
        entries.extend(part.body)
        return None if part.flags & ofp.OFPMPF_REPLY_MORE else self._parts.pop(part.xid)

    def ping(self, now: float) -> None:
        """Start timing the control channel."""
        self._echo = self.send(messages.ECHO), now

    @property
    def is_pinged(self) -> bool:
        """Whether an echo request awaits its reply."""
        return self._echo is not None

    def pong(self, xid: int, now: float) -> None:
        """Finish timing the control channel."""
        if self._echo and self._echo[0] == xid:
            self._round_trips_s.append(now - self._echo[1])
            self._echo = None

    def round_trip_s(self, now: float) -> float:
        """The latest round trip over the control channel; for one under way, its time so far."""
        if self._echo:
            return now - self._echo[1]
        return self._round_trips_s[-1] if self._round_trips_s else 0.0

    @property
    def delay_s(self) -> float:
        """One way between controller and switch: half of the shortest recent round trip."""
        return min(self._round_trips_s, default=0.0) / 2


def _no_later(xid: int, than: int) -> bool:
    """Compare transaction ids, which wrap around."""
    return (than - xid) % 2**32 < 2**31
