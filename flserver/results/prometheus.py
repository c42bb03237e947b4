"""The server's Prometheus metrics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import Counter, Gauge, Histogram, start_http_server

from flserver.results.rows import RoundRow, TaskRow
from hybridflow_utils.errors import InputError

_ROUND = Gauge("hybridflow_server_round", "The last finished round")
_ACCURACY = Gauge("hybridflow_server_accuracy", "Accuracy of the last evaluated model")
_CLIENTS = Gauge("hybridflow_server_clients", "Clients in the last round", ["mode"])
_DURATION = Histogram(
    "hybridflow_server_round_seconds", "Round times", buckets=[2**n for n in range(14)]
)
_LATE = Counter("hybridflow_server_late_merges", "Updates merged late")
_TASKS = Counter("hybridflow_server_tasks", "Ended tasks", ["outcome"])
_BYTES = Counter("hybridflow_server_bytes", "Model bytes moved", ["direction"])
CONTROLLER_FAULTS = Counter("hybridflow_server_controller_faults", "Failed controller requests")


def observe_round(row: RoundRow, tasks: Sequence[TaskRow]) -> None:
    _ROUND.set(row.round)
    if row.accuracy is not None:
        _ACCURACY.set(row.accuracy)
    _CLIENTS.labels("sync").set(row.n_sync)
    _CLIENTS.labels("async").set(row.n_async)
    _DURATION.observe(row.duration_s)
    _LATE.inc(row.n_merged_late)
    for task in tasks:
        _TASKS.labels(task.outcome).inc()
    _BYTES.labels("s2c").inc(sum(task.s2c_bytes for task in tasks))
    _BYTES.labels("c2s").inc(sum(task.c2s_bytes for task in tasks))


@contextmanager
def served(port: int | None) -> Iterator[None]:
    """Serve the metrics on loopback for the length of a run, if a port is given."""
    if port is None:
        yield
        return
    try:
        server, _ = start_http_server(port, addr="127.0.0.1")
    except OSError as error:
        raise InputError(f"training.metrics_port: cannot listen on {port}: {error}") from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
