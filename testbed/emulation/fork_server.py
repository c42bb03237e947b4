"""A process that loads torch and the data once, and forks the server and every client."""

import json
import multiprocessing
import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from flserver.errors import RunError
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic
from mininet_topos import linux, sandbox
from mininet_topos.linux import EmulationError
from mininet_topos.topology import Layout
from testbed.config import Experiment
from testbed.emulation.job import FAILURE, EmulationJob

_FORK = multiprocessing.get_context("fork")


class Child:
    """A process that the fork server has forked."""

    def __init__(self, pid: int) -> None:
        self.pid, self.signalled = pid, False
        self._handle: int | None = None
        with suppress(ProcessLookupError):
            self._handle = os.pidfd_open(pid)

    def signal(self, number: int) -> None:
        """Send it a signal, unless it has ended."""
        self.signalled = True
        if self._handle is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._handle, number)

    def alive(self) -> bool:
        """Whether it has yet to end."""
        if self._handle is None:
            return False
        ending = select.poll()
        ending.register(self._handle, select.POLLIN)
        return not ending.poll(0)


class ForkServer:
    """Starts loading at once. Make it before any thread, which a fork would not carry over."""

    def __init__(self, job: EmulationJob, config: Experiment, layout: Layout) -> None:
        self._orders, far_end = _FORK.Pipe()
        _FORK.Process(target=_serve_forks, args=(far_end, job, config, layout)).start()
        far_end.close()

    def spawn(self, host: str, namespace: Path, resume: bool = False) -> Child:
        """Start the server or a client on its host, once the loading is done."""
        try:
            self._orders.send_bytes(json.dumps([host, str(namespace), resume]).encode())
            return Child(int(self._orders.recv_bytes()))
        except (EOFError, ConnectionError):
            raise failure("the model and data could not be loaded") from None


def failure(otherwise: str) -> Exception:
    """The error with which a process gave up, or else one that says `otherwise`."""
    if not FAILURE.exists():
        return EmulationError(otherwise)
    is_input, message = json.loads(FAILURE.read_bytes())
    return InputError(message) if is_input else EmulationError(message)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, EmulationError, OSError) as error:
        write_atomic(FAILURE, json.dumps([isinstance(error, InputError), str(error)]))
        raise SystemExit(1) from None


def _serve_forks(orders: Connection, job: EmulationJob, config: Experiment, layout: Layout) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The kernel ends this with the sandbox.
    linux.join(sandbox.OUTSIDE)  # The data may have to be downloaded.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with _reported(), job.user.acting():
        from testbed.emulation.roles import Roles

        roles = Roles(job, config, layout)

    def run_on_host(host: str, namespace: str, resume: bool) -> None:
        orders.close()
        linux.join(Path(namespace))
        job.user.become()
        if host != layout.server.name:
            roles.client(host)
            return
        with _reported():
            roles.server(resume)

    while True:
        child = _FORK.Process(target=run_on_host, args=json.loads(orders.recv_bytes()))
        child.start()
        orders.send_bytes(str(child.pid).encode())
