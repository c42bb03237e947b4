"""The controller's state as Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from controller.service import Service
from hybridflow_utils.errors import InputError

PREFIX = "hybridflow_controller_"
COUNTERS = {
    "requests": "ZeroMQ requests received",
    "requests_refused": "Requests answered with an error",
    "packet_ins": "Packets handed over by the switches, probes included",
    "packet_ins_dropped": "Packets dropped for passing their port's allowance",
    "probes_rejected": "Probes that were unknown, used, late or in the wrong place",
    "switch_connections": "Times that a switch connected",
    "switch_errors": "Error messages from the switches",
    "paths_repaired": "Clients given new paths after a failure",
    "paths_failed": "Clients whose paths the switches did not confirm",
}
LINK_FIELDS = ("capacity_mbps", "used_mbps", "tcp_mbps", "latency_ms", "loss", "flows")


def measure(service: Service) -> Iterator[Metric]:
    """Read the metrics off the service."""
    fabric = service.fabric
    snapshot = fabric.snapshot()
    for name, text in COUNTERS.items():
        yield CounterMetricFamily(PREFIX + name, text, fabric.counts[name])
    rules = sum(switch.rule_count() for switch in fabric.switches.values())
    for name, text, value in (
        ("switches", "Connected switches", len(fabric.switches)),
        ("links", "Directed links", len(snapshot.links)),
        ("hosts", "Known IP addresses", len(snapshot.hosts)),
        ("clients", "Clients that the controller keeps state for", len(service.clients)),
        ("rules", "Lasting rules in all switches", rules),
    ):
        yield GaugeMetricFamily(PREFIX + name, text, value)
    for field in LINK_FIELDS:
        gauge = GaugeMetricFamily(
            f"{PREFIX}link_{field}", f"A snapshot's {field}", labels=["src", "dst"]
        )
        for link in snapshot.links:
            gauge.add_metric([str(link.src), str(link.dst)], getattr(link, field))
        yield gauge
    gauge = GaugeMetricFamily(
        f"{PREFIX}link_mtu", "Largest probe that passed", labels=["src", "dst"]
    )
    for ends, mtu in fabric.topology.mtus().items():
        if mtu:
            gauge.add_metric(list(map(str, ends)), mtu)
    yield gauge


class Metrics(Collector):
    """A registry that calls `read` on each scrape, and times the requests."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.request_seconds = Histogram(
            PREFIX + "request_seconds", "Time to answer a request", registry=self._registry
        )

    def collect(self) -> Iterable[Metric]:
        """Give the current metrics."""
        return self._read()

    def serve(self, host: str, port: int) -> None:
        """Start the HTTP endpoint in the background."""
        try:
            start_http_server(port, host, self._registry)
        except OSError as error:
            raise InputError(f"metrics_port: cannot listen on {host}:{port}: {error}") from error
