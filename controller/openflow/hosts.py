"""Where the hosts are. A host keeps its place and address for as long as it answers ARP there."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from controller.openflow import packets
from controller.openflow.topology import End

MAX_PER_PORT = 512  # MAC and IP addresses together
MAX_IN_ALL = 32_768
LEASE_S = 120.0
ASK_EVERY_S = 0.25
MAX_ASKS = 6


@dataclass
class _Lease:
    end: End
    due_s: float
    asks: int = 0


class Hosts:
    """MAC addresses by port and IP addresses by MAC. `version` changes when either does.

    An address that has been quiet for long, or that is claimed from somewhere else, is asked for
    at its known place, and is given up only if no answer comes.
    """

    def __init__(self, emit: Callable[[End, bytes], None]) -> None:
        self.version = 0
        self.places: dict[str, End] = {}
        self.macs: dict[str, str] = {}
        self._emit = emit
        self._leases: dict[str, _Lease] = {}  # by MAC or IP address
        self._load: Counter[End] = Counter()
        self._addresses: Counter[End] = Counter()

    def place_of(self, ip: str) -> End | None:
        """The port behind which an IP address is."""
        return self._leases[ip].end if ip in self.macs else None

    def has_address(self, end: End) -> bool:
        """Whether an IP address is known behind a port."""
        return self._addresses[end] > 0

    def hear(self, mac: str, ip: str | None, end: End, now: float) -> bool:
        """Learn from a frame that came in at `end`, and say whether its sender belongs there."""
        if self.places.get(mac, end) != end:
            self._recheck(mac, now)
            return False
        if not self._renew(mac, end, now):
            return False
        self.places[mac] = end
        if ip is None:
            return True
        if self.macs.get(ip, mac) != mac:
            self._recheck(ip, now)
        elif self._renew(ip, end, now) and ip not in self.macs:
            self.macs[ip] = mac
            self._addresses[end] += 1
        return True

    def forget_where(self, condition: Callable[[str, End], bool]) -> None:
        """Forget the hosts for whose MAC address and port `condition` holds."""
        for mac, end in list(self.places.items()):
            if condition(mac, end):
                self._forget(mac)

    def tick(self, now: float) -> None:
        """Ask for the addresses that are due, and give up those that stay silent."""
        for key in [key for key, lease in self._leases.items() if lease.due_s <= now]:
            if (lease := self._leases.get(key)) is None:
                continue
            if lease.asks == MAX_ASKS:
                self._forget(key)
                continue
            lease.asks += 1
            lease.due_s = now + ASK_EVERY_S
            for ip in [key] if key in self.macs else self._ips(key)[:1]:
                self._emit(lease.end, packets.who_has(ip))

    def _ips(self, mac: str) -> list[str]:
        return [ip for ip, owner in self.macs.items() if owner == mac]

    def _renew(self, key: str, end: End, now: float) -> bool:
        if key not in self._leases:
            if self._load[end] >= MAX_PER_PORT or len(self._leases) >= MAX_IN_ALL:
                return False
            self._load[end] += 1
            self.version += 1
        self._leases[key] = _Lease(end, now + LEASE_S)
        return True

    def _recheck(self, key: str, now: float) -> None:
        lease = self._leases[key]
        if not lease.asks:
            lease.due_s = min(lease.due_s, now)

    def _forget(self, key: str) -> None:
        end = self._leases.pop(key).end
        self._load[end] -= 1
        self.version += 1
        if self.macs.pop(key, None):
            self._addresses[end] -= 1
        else:
            del self.places[key]
            for ip in self._ips(key):
                self._forget(ip)
