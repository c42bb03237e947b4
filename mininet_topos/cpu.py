"""Telling whether the machine's CPU, and not the links, sets an emulation's times."""

import time
from dataclasses import dataclass
from pathlib import Path

from mininet_topos.background import Background
from mininet_topos.network import EmulatedNetwork
from mininet_topos.ovs import packet_sockets

BACKLOG_FRAMES = 128
"""Unread frames at one port past which the switch is behind: four of its batches."""
RATE_WINDOW_S = 1.0
MIN_CARRIED_SHARE = 0.8
"""Below this share of the background that the links have room for, the switches are behind."""
MAX_BEHIND_SHARE = 0.2
MAX_BUSY_SHARE = 0.95


@dataclass(frozen=True)
class CpuVerdict:
    """Shares of the time that all cores were busy, and that the switches were behind."""

    busy_share: float
    behind_share: float

    @property
    def bound(self) -> bool:
        """Whether the run's times say more about this machine than about the network."""
        return self.behind_share > MAX_BEHIND_SHARE or self.busy_share > MAX_BUSY_SHARE


class CpuWatch:
    """Looks for packets that wait for the CPU, and not behind a link's shaper as they should.

    The userspace datapath shows them in its sockets. The kernel's has no such queue, so there the
    links must carry the background that they have room for. The switch daemon's own CPU time is
    no guide, since it forwards in larger batches as load rises.
    """

    def __init__(self, network: EmulatedNetwork, background: Background) -> None:
        self._network, self._background = network, background
        self._samples = self._behind = 0
        self._start = _ticks()
        self._due_mbps: dict[tuple[int, int], float] = {}  # Each link's least in this window.
        self._open_window()

    def sample(self) -> CpuVerdict:
        """Take one more look, and judge all of them."""
        behind = self._queues() if self._network.ovs.datapath == "user" else self.falls_short()
        if behind is not None:
            self._samples += 1
            self._behind += behind
        idle, total = (now - start for now, start in zip(_ticks(), self._start, strict=True))
        return CpuVerdict(1 - idle / total if total else 0.0, self._behind / max(self._samples, 1))

    def falls_short(self) -> bool | None:
        """Whether the links carried too little in the last window; None until it has passed.

        All of a link's traffic counts, so background that gives way to the training is not short.
        """
        self._due_mbps = {link: min(self._due_mbps[link], now) for link, now in self._due().items()}
        opened_s, before, due_mbps = self._opened_s, self._sent_bytes, self._due_mbps
        if time.monotonic() < opened_s + RATE_WINDOW_S:
            return None
        self._open_window()
        mbps_per_byte = 8e-6 / (self._opened_s - opened_s)
        carried_mbps = sum(
            min((self._sent_bytes[link] - before[link]) * mbps_per_byte, mbps)
            for link, mbps in due_mbps.items()
        )
        return carried_mbps < MIN_CARRIED_SHARE * sum(due_mbps.values())

    def _queues(self) -> bool:
        # The kernel counts a frame's overhead.
        backlog_bytes = BACKLOG_FRAMES * 1.5 * self._network.config.mtu
        return any(int(row[6]) > backlog_bytes for row in packet_sockets())

    def _due(self) -> dict[tuple[int, int], float]:
        offered, capacities = self._background.offered_mbps(), self._network.capacities
        return {link: min(mbps, capacities[link]) for link, mbps in offered.items()}

    def _open_window(self) -> None:
        self._opened_s, self._sent_bytes = time.monotonic(), self._network.sent_bytes()
        self._due_mbps = self._due()


def _ticks() -> tuple[int, int]:
    """The machine's idle and total clock ticks. Niced work gives way, so it counts as idle."""
    with Path("/proc/stat").open() as stat:
        ticks = [int(field) for field in stat.readline().split()[1:9]]
    return ticks[1] + ticks[3] + ticks[4], sum(ticks)
