"""An Open vSwitch of the sandbox's own."""

import subprocess
from contextlib import suppress
from pathlib import Path

from mininet_topos.linux import (
    MAX_BUFFER_BYTES,
    EmulationError,
    borrow_socket,
    favour,
    run,
    set_buffers,
    works,
)
from mininet_topos.sandbox import PRIVATE, wait_for

RECEIVE_BUFFER_BYTES = 4 * 2**20


class OpenVSwitch:
    """The database and the switch daemon. `datapath` is "kernel" where the machine has it."""

    def __init__(self) -> None:
        self.datapath = "kernel" if _has_kernel_datapath() else "user"
        database, db_socket = PRIVATE / "conf.db", PRIVATE / "db.sock"
        run("ovsdb-tool", "create", database)
        _daemon("ovsdb-server", str(database), f"--remote=punix:{db_socket}")
        wait_for(db_socket.exists, "ovsdb-server", every_s=0.01)
        run("ovs-vsctl", "--retry", "--timeout=60", "--no-wait", "init")
        self._switchd = _daemon("ovs-vswitchd", f"unix:{db_socket}")
        self.pid = self._switchd.pid
        favour(self.pid, niceness=-10)

    def check(self) -> None:
        """Raise if the switches are gone."""
        if self._switchd.poll() is not None:
            raise EmulationError(f"ovs-vswitchd ended with status {self._switchd.returncode}")

    def widen_buffers(self, switch: str) -> None:
        """Keep the userspace datapath's sockets from coupling links or dropping bursts.

        All ports send through one socket, and a packet counts against that socket's buffer until
        it leaves its link's queue, so one full queue would starve every other link. The buffer is
        raised on the socket itself: `net.core.wmem_default` belongs to the whole machine.
        """
        if self.datapath == "kernel":
            return
        # The daemon opens that socket on its first send. No host answers this frame.
        frame = "020000000000" * 2 + "88b6" + "00" * 46
        run("ovs-ofctl", "-O", "OpenFlow13", "packet-out", switch, "controller", "all", frame)
        wait_for(lambda: any(row[4] == "0" for row in packet_sockets()), "the switches' socket")
        names = {f"socket:[{row[8]}]" for row in packet_sockets()}
        for entry in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if str(entry.readlink()) in names:
                    self._widen(int(entry.name))

    def _widen(self, descriptor: int) -> None:
        try:
            with borrow_socket(self.pid, descriptor) as port:
                set_buffers(port, MAX_BUFFER_BYTES, RECEIVE_BUFFER_BYTES)
        except OSError as error:
            raise EmulationError(
                f"cannot raise the switches' socket buffers ({error.strerror}); this takes "
                "Linux 5.6 and CAP_SYS_PTRACE, or the openvswitch kernel module"
            ) from error


def packet_sockets() -> list[list[str]]:
    """The rows of /proc/net/packet: 4 is the interface, 6 the bytes unread, 8 the inode."""
    return [line.split() for line in Path("/proc/net/packet").read_text().splitlines()[1:]]


def _has_kernel_datapath() -> bool:
    return works("ovs-dpctl", "add-dp", "trial") and works("ovs-dpctl", "del-dp", "trial")


def _daemon(*command: str) -> subprocess.Popen[bytes]:
    options = ["--pidfile", "--log-file", "-vconsole:off", "-vsyslog:off", "-vfile:warn"]
    return subprocess.Popen(
        [*command, *options],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
