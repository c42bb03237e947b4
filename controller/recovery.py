"""Getting the network back after a restart or an outage, without breaking its transfers."""

import logging
from collections.abc import Callable

from controller.openflow.fabric import Fabric
from controller.saved_state import SavedState

log = logging.getLogger(__name__)

RECONNECT_S = 8.5  # Open vSwitch tries to reconnect at least every 8 s
LINKS_S = 1.0  # for the links of the last switch that returns from an outage to be found
LOST_LINK_S = 3.0  # a saved link that is not found this long after its switches has failed


class Recovery:
    """Keeps the fabric frozen from when a switch returns with our rules until the others are back.

    It uses an earlier controller's `saved` state only once a switch turns out to hold such rules.
    It then puts the hosts and paths back, and gives the rest to `adopt`.
    """

    def __init__(
        self, saved: SavedState | None, now: float, adopt: Callable[[SavedState], None]
    ) -> None:
        self._saved, self._adopt = saved, adopt
        self._start_deadline_s = self._unfreeze_s = now + RECONNECT_S
        self._empty_switches = 0
        self._awaited: set[int] = set()  # the switches of an outage
        self._pinged_s = self._missed_s = now

    @property
    def is_over(self) -> bool:
        """Whether the saved state is used up or given up, so that its file may be replaced."""
        return self._saved is None

    def blocks_requests(self, now: float) -> bool:
        """Whether requests and repairs had better wait for the switches."""
        is_starting = bool(self._saved and self._saved.switches) and now < self._start_deadline_s
        return is_starting or bool(self._awaited)

    def switch_joined(self, fabric: Fabric, dpid: int, has_our_rules: bool, now: float) -> None:
        """Freeze the fabric if the switch has rules to lose, and others may still be away."""
        if fabric.frozen:
            return
        if not has_our_rules:
            self._empty_switches += 1
            return
        if self._saved:
            self._take_over(fabric, self._saved, now)
        elif lost_with := fabric.outages.lost_with(dpid):
            log.info(
                "switch %d is back; changing no rule until %d more answer", dpid, len(lost_with)
            )
            fabric.outages.hear(dpid, now)
            self._awaited, self._pinged_s, self._missed_s = lost_with, fabric.outages.clock_s, now
            fabric.ping_all()
        else:
            return
        fabric.frozen, self._unfreeze_s = True, now + RECONNECT_S

    def check(self, fabric: Fabric, now: float) -> None:
        """End if the network is back, overdue, or another one."""
        if self._saved:
            self._check_restart(fabric, self._saved, now)
        elif self._awaited:
            self._check_outage(fabric, now)

    def end(self, fabric: Fabric) -> None:
        """Go on with whatever has come back."""
        self._saved, self._awaited, fabric.frozen = None, set(), False

    def _take_over(self, fabric: Fabric, saved: SavedState, now: float) -> None:
        log.info("taking over %d paths from the last controller", len(saved.routes))
        for mac, end in saved.places.items():
            fabric.hosts.hear(mac, None, end, now)
        for ip, mac in saved.macs.items():
            if mac in saved.places:
                fabric.hosts.hear(mac, ip, saved.places[mac], now)
        fabric.routes.update({(src, dst): path for src, dst, path in saved.routes})
        self._missed_s = now
        self._adopt(saved)

    def _check_outage(self, fabric: Fabric, now: float) -> None:
        heard_s = fabric.outages.heard_s
        if any(n not in fabric.switches or heard_s[n] < self._pinged_s for n in self._awaited):
            self._missed_s = now
        if now >= min(self._unfreeze_s, self._missed_s + LINKS_S):
            self.end(fabric)
            fabric.refresh(now)  # before the waiting requests go on

    def _check_restart(self, fabric: Fabric, saved: SavedState, now: float) -> None:
        is_late = now >= self._unfreeze_s
        if fabric.frozen:
            has_switches = all(dpid in fabric.switches for dpid in saved.switches)
            if not has_switches:
                self._missed_s = now
            is_back = has_switches and all(link in fabric.topology.links for link in saved.links)
            if is_back or is_late or now >= self._missed_s + LOST_LINK_S:
                self.end(fabric)
        elif self._empty_switches >= (1 if is_late or len(saved.switches) < 2 else 2):
            log.info("the switches hold no rules of ours, so the saved state is another network's")
            self.end(fabric)
