"""What the processes of one emulated run share: whose run it is, and where they meet."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from hybridflow_utils.settings import Settings
from mininet_topos.sandbox import PRIVATE
from testbed.config import Experiment

SHARED = PRIVATE / "run"
CONTROLLER_ENDPOINT = f"ipc://{SHARED}/controller"
FACTS = SHARED / "facts.json"
"""The supervisor's latest figures on the emulation, for the run's summary."""
CONNECTED = SHARED / "connected"
"""From the server, once every client has joined. Holds the run time at which training goes on."""
GO = SHARED / "go"
"""From the supervisor, once the network is ready."""
DONE = SHARED / "done"
"""From the server, once it has written the run's summary."""
OVERRUNS = SHARED / "overruns"
"""From the clients: a byte for each task whose training took longer than its stated time."""
FAILURE = SHARED / "failure.json"
"""From a process that gives up: its error's kind and message."""


class User(Settings):
    """Who asked for the run. Only the network runs as root; all else runs as this user."""

    uid: int
    gid: int
    groups: list[int]

    @classmethod
    def current(cls) -> Self:
        """The user of this process."""
        return cls(uid=os.getuid(), gid=os.getgid(), groups=os.getgroups())

    def become(self) -> None:
        """Give up root for good."""
        os.setgroups(self.groups)
        os.setgid(self.gid)
        os.setuid(self.uid)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Read and write files as this user for a while."""
        os.setgroups(self.groups)
        os.setegid(self.gid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)


class EmulationJob(Settings):
    """One emulated run. With no `config`, it follows the config.yaml in `out`."""

    out: Path
    resume: bool
    quiet: bool
    user: User
    config: Experiment | None = None

    def log(self, name: str) -> Path:
        """The log file of one of the run's processes."""
        return self.out / "logs" / f"{name}.log"
