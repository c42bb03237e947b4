"""What this machine can run, and the command that mends each lack. Nothing heavy is imported."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

PROGRAMS = {
    "mnexec": "mininet",
    "ovs-vswitchd": "openvswitch-switch",
    "ovsdb-server": "openvswitch-switch",
    "ovs-vsctl": "openvswitch-switch",
    "ip": "iproute2",
    "tc": "iproute2",
    "ethtool": "ethtool",
    "ifconfig": "net-tools",
    "unshare": "util-linux",
}
"""The programs that an emulation runs, and the Debian package of each."""
TRAINING_MODULES = ("torch", "flwr", "flwr_datasets", "topohub")

_INSTALL = "pip install -r requirements.txt"
_MODULES = "sudo apt-get install linux-modules-extra-$(uname -r)"


@dataclass(frozen=True)
class Check:
    """One thing that the machine has or lacks. `fix` is empty where nothing needs mending."""

    name: str
    ok: bool
    detail: str
    fix: str = ""


def checks() -> list[Check]:
    """Every check: what training and the controller need, then emulation, then its extras."""
    found = [_training(), _controller(), *_needs()]
    if sys.platform == "linux":
        found += [
            _extra("kernel datapath", "openvswitch", "switches forward in user space, more slowly"),
            _extra("netem", "sch_netem", "emulated links have a rate and a queue but no delay"),
        ]
    return found


def why_no_emulation() -> str | None:
    """The first lack that rules out the `mininet` backend, with its mending, or None."""
    lacks = (f"{check.detail} (mend: {check.fix})" for check in _needs() if not check.ok)
    return next(lacks, None)


def ryu_manager() -> Path | None:
    """The `ryu-manager` of this Python environment, if Ryu is installed."""
    command = Path(sys.executable).with_name("ryu-manager")
    return command if command.exists() else None


def _needs() -> list[Check]:
    if sys.platform != "linux":
        return [Check("Linux", False, "emulation needs Linux", "use network.backend=sim")]
    return [_programs(), _mininet(), _root(), _switching()]


def _verdict(name: str, lack: str, fix: str, detail: str) -> Check:
    return Check(name, False, lack, fix) if lack else Check(name, True, detail)


def _training() -> Check:
    missing = ", ".join(name for name in TRAINING_MODULES if not find_spec(name))
    lack = missing and f"Python lacks {missing}"
    return _verdict("training", lack, _INSTALL, "PyTorch and Flower; the simulator can run")


def _controller() -> Check:
    lack = "" if ryu_manager() or find_spec("os_ken") else "Python has neither Ryu nor os-ken"
    detail = "ryu-manager" if ryu_manager() else "os-ken, through `hybridflow controller`"
    return _verdict("controller", lack, _INSTALL, detail)


def _mininet() -> Check:
    lack = "" if find_spec("mininet") else "Python lacks mininet"
    return _verdict("Mininet", lack, "pip install mininet setuptools", "the Python package")


def _programs() -> Check:
    missing = [name for name in PROGRAMS if not _which(name)]
    packages = " ".join(dict.fromkeys(PROGRAMS[name] for name in missing))
    lack = packages and f"no {', '.join(missing)}"
    detail = "Open vSwitch, mnexec and the network tools"
    return _verdict("programs", lack, f"sudo apt-get install {packages}", detail)


def _root() -> Check:
    if os.geteuid() != 0:
        lack = "" if _which("sudo") else "not root, and no sudo"
        return _verdict("root", lack, "su -c 'apt-get install sudo'", "a run asks for sudo")
    trial = [_which("unshare") or "true", "--net", "--pid", "--fork", "--mount-proc", "true"]
    refused = subprocess.run(trial, capture_output=True).returncode
    lack = "root may not make namespaces here" if refused else ""
    return _verdict("root", lack, "docker run --privileged ...", "may make namespaces")


def _switching() -> Check:
    """The userspace datapath needs tap devices, and Linux 5.6 to have its buffers raised."""
    if _has_module("openvswitch"):
        return Check("switching", True, "in the kernel")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 6):
        return Check("switching", False, "no openvswitch module, and Linux before 5.6", _MODULES)
    lack = "" if Path("/dev/net/tun").exists() else "no /dev/net/tun"
    return _verdict("switching", lack, "sudo modprobe tun", "in user space")


def _extra(name: str, module: str, without: str) -> Check:
    lack = "" if _has_module(module) else f"optional; without it {without}"
    return _verdict(name, lack, _MODULES, f"the {module} module")


def _has_module(name: str) -> bool:
    """Whether the kernel has a module loaded, built in or on disk."""
    lists = Path("/lib/modules", platform.release())
    return Path("/sys/module", name).exists() or any(
        path.exists() and f"/{name}.ko" in path.read_text()
        for path in (lists / "modules.builtin", lists / "modules.dep")
    )


def _which(program: str) -> str | None:
    from mininet_topos.linux import SYSTEM_PATH  # That module loads libc, which Windows lacks.

    return shutil.which(program, path=os.environ.get("PATH", "") + os.pathsep + SYSTEM_PATH)
