"""Background traffic: a rate-capped flow on each directed link, all driven by one thread."""

import select
import socket
import threading
import time
from contextlib import suppress

from mininet_topos import traffic
from mininet_topos.laws import Steps
from mininet_topos.linux import favour, inside, set_buffers
from mininet_topos.network import ETHERNET_HEADER_BYTES, EmulatedNetwork, background_host

FIRST_PORT = 20_000
"""A flow goes to this port plus its sender's datapath id."""
MAX_STALL_S = 0.05
CATCH_UP_S = 0.5
"""A flow that catches up aims to send its backlog in this time, which soon fills a link."""

_SO_MAX_PACING_RATE = 47
_ZEROS = memoryview(bytes(4 * 2**20))


class _Flow:
    """A sender and its receiver. Rates count whole frames, as the links do."""

    kind: socket.SocketKind
    header_bytes: int
    tick_s: float

    def __init__(self, network: EmulatedNetwork, src: int, dst: int, steps: Steps) -> None:
        self.payload_bytes = network.config.mtu - self.header_bytes
        self.frame_bytes = network.config.mtu + ETHERNET_HEADER_BYTES
        self.address = background_host(dst).ip, FIRST_PORT + src
        with inside(network.namespace(background_host(dst).name)):
            self.receiver = socket.socket(type=self.kind | socket.SOCK_NONBLOCK)
        with inside(network.namespace(background_host(src).name)):
            self.sender = socket.socket(type=self.kind | socket.SOCK_NONBLOCK)
        self.receiver.bind(self.address)
        self.link, self._network = (src, dst), network
        self._rate_mbps = self._backlog_bytes = 0.0
        self._steps, self._next = steps, next(steps)

    @property
    def rate_mbps(self) -> float:
        """What it tries to send. While its link is down it stops, rather than take a detour."""
        return self._rate_mbps if self._network.capacities[self.link] else 0.0

    @property
    def frames_per_s(self) -> float:
        return self.rate_mbps * 1e6 / 8 / self.frame_bytes

    def follow(self, now_s: float) -> None:
        """Take up the rate that the schedule gives at this time."""
        while self._next[0] <= now_s:
            self._rate_mbps, self._backlog_bytes = self._next[1], 0.0
            self._next = next(self._steps)

    def pump(self, elapsed_s: float) -> None:
        """Send what is due."""
        raise NotImplementedError

    def got_through(self) -> bool:
        """Whether the sender has reached the receiver."""
        raise NotImplementedError


class _TcpFlow(_Flow):
    """The kernel paces an always-full socket, so a flow catches up only if its pace is raised."""

    kind, header_bytes, tick_s = socket.SOCK_STREAM, 52, 0.1
    _accepted: socket.socket | None = None
    _got_bytes = 0
    _sink = bytearray(len(_ZEROS))

    def __init__(self, network: EmulatedNetwork, src: int, dst: int, steps: Steps) -> None:
        super().__init__(network, src, dst, steps)
        there, back = network.layout.links[src, dst], network.layout.links[dst, src]
        buffered_s = 3 * self.tick_s + 2 * (there.latency_ms + back.latency_ms) / 1e3
        queue_bytes = network.config.queue_packets * self.frame_bytes
        room = round(queue_bytes + buffered_s * there.capacity_mbps * 1e6 / 8)
        for end in self.sender, self.receiver:
            set_buffers(end, room, room)
        self.receiver.listen()

    def pump(self, elapsed_s: float) -> None:
        # At a rate near zero the kernel would put its next packet far beyond the next step.
        pace = round(max(self.frames_per_s, 1) * self.payload_bytes)
        if self._network.config.background.catch_up and self.frames_per_s and self._accepted:
            self._backlog_bytes = max(self._backlog_bytes + pace * elapsed_s - self._got_bytes, 0.0)
            pace += round(self._backlog_bytes / CATCH_UP_S)
        self.sender.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, min(pace, 2**31 - 1))
        try:
            self.sender.send(_ZEROS[: round(2 * pace * elapsed_s) if self.frames_per_s else 0])
        except BlockingIOError:
            pass
        except OSError:  # Not yet connected, or the link was down for long enough to end it.
            self.sender.connect_ex(self.address)
        with suppress(BlockingIOError):
            self._accepted = self.receiver.accept()[0]
        if self._accepted:
            self._got_bytes, flags = 0, socket.MSG_TRUNC | socket.MSG_DONTWAIT
            with suppress(OSError):
                self._got_bytes = self._accepted.recv_into(self._sink, 0, flags)

    def got_through(self) -> bool:
        return self._accepted is not None


class _UdpFlow(_Flow):
    """Datagrams at the set rate whatever becomes of them. The receiver never reads."""

    kind, header_bytes, tick_s = socket.SOCK_DGRAM, 28, 0.01

    def __init__(self, network: EmulatedNetwork, src: int, dst: int, steps: Steps) -> None:
        super().__init__(network, src, dst, steps)
        self._owed_frames = 0.0
        self.sender.connect(self.address)
        set_buffers(self.receiver, 0, 0)

    def pump(self, elapsed_s: float) -> None:
        # After a stall of this process, what was missed is dropped and not sent as a burst.
        self._owed_frames += self.frames_per_s * min(elapsed_s, MAX_STALL_S)
        due, self._owed_frames = divmod(self._owed_frames, 1)
        payload = _ZEROS[: self.payload_bytes]
        with suppress(OSError):
            for _ in range(int(due)):
                self.sender.send(payload)

    def got_through(self) -> bool:
        with suppress(OSError):
            self.sender.send(b"")  # A flow may begin at a rate of zero.
        arrival = select.poll()
        arrival.register(self.receiver, select.POLLIN)
        return bool(arrival.poll(0))


class Background:
    """Holds every flow at its first rate from now, and follows the schedule from `begin`."""

    def __init__(self, network: EmulatedNetwork, seed: int) -> None:
        self._origin: float | None = None
        self._flows: list[_Flow] = []
        protocol = network.config.background.protocol
        if protocol == "none":
            return
        kind = _TcpFlow if protocol == "tcp" else _UdpFlow
        rates = traffic.schedule(network.config, network.layout, seed)
        self._flows = [kind(network, *link, steps) for link, steps in rates.items()]
        threading.Thread(target=self._drive, args=(kind.tick_s,), daemon=True).start()

    def flowing(self) -> bool:
        """Whether every flow has reached its receiver. A lost ARP request delays one a second."""
        return not [flow for flow in self._flows if not flow.got_through()]

    def offered_mbps(self) -> dict[tuple[int, int], float]:
        """What each directed link's flow tries to send now."""
        return {flow.link: flow.rate_mbps for flow in self._flows}

    def begin(self, at_s: float = 0.0) -> None:
        """Make this instant the schedule's time `at_s`."""
        self._origin = time.monotonic() - at_s

    def _drive(self, tick_s: float) -> None:
        favour(threading.get_native_id())
        last = time.monotonic()
        while True:
            time.sleep(max(0.0, last + tick_s - time.monotonic()))
            now = time.monotonic()
            for flow in self._flows:
                flow.follow(0.0 if self._origin is None else now - self._origin)
                flow.pump(now - last)
            last = now
