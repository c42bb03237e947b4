"""What this machine can run, and the command that fixes each problem. Nothing heavy is imported."""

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
_FINAL_PYTHON = (
    "uv python install 3.12 (or, on Ubuntu, python3.12-venv from ppa:deadsnakes/ppa); "
    "then rm -r .venv && make install"
)
_MODULES = "sudo apt-get install linux-modules-extra-$(uname -r)"


@dataclass(frozen=True)
class Check:
    """One requirement, and whether the machine meets it. `fix` is empty if it does."""

    name: str
    ok: bool
    detail: str
    fix: str = ""


def checks() -> list[Check]:
    """Every check: what training and the controller need, then emulation, then its extras."""
    found = [_python(), _training(), _controller(), *_emulation_checks()]
    if sys.platform == "linux":
        found += [
            _extra("kernel datapath", "openvswitch", "switches forward in user space, more slowly"),
            _extra("netem", "sch_netem", "emulated links have a rate and a queue but no delay"),
        ]
    return found


def why_no_emulation() -> str | None:
    """The first problem that rules out the `mininet` backend, with its fix, or None."""
    problems = (
        f"{check.detail} (fix: {check.fix})" for check in _emulation_checks() if not check.ok
    )
    return next(problems, None)


def ryu_manager() -> Path | None:
    """The `ryu-manager` of this Python environment, if Ryu is installed."""
    command = Path(sys.executable).with_name("ryu-manager")
    return command if command.exists() else None


def _emulation_checks() -> list[Check]:
    if sys.platform != "linux":
        return [Check("Linux", False, "emulation needs Linux", "use network.backend=sim")]
    return [_programs(), _mininet(), _root(), _switching()]


def _verdict(name: str, problem: str, fix: str, detail: str) -> Check:
    return Check(name, False, problem, fix) if problem else Check(name, True, detail)


def _python() -> Check:
    """Ubuntu 22.04's python3.11 is a release candidate, on which `torch.optim` fails."""
    version = platform.python_version()
    is_final = sys.version_info.releaselevel == "final"
    problem = "" if is_final else f"{version} is not a final release, and PyTorch may fail on it"
    return _verdict("Python", problem, _FINAL_PYTHON, version)


def _training() -> Check:
    missing = ", ".join(name for name in TRAINING_MODULES if not find_spec(name))
    problem = missing and f"Python lacks {missing}"
    return _verdict("training", problem, _INSTALL, "PyTorch and Flower; the simulator can run")


def _controller() -> Check:
    problem = "" if ryu_manager() or find_spec("os_ken") else "Python has neither Ryu nor os-ken"
    detail = "ryu-manager" if ryu_manager() else "os-ken, through `hybridflow controller`"
    return _verdict("controller", problem, _INSTALL, detail)


def _mininet() -> Check:
    problem = "" if find_spec("mininet") else "Python lacks mininet"
    return _verdict("Mininet", problem, "pip install mininet setuptools", "the Python package")


def _programs() -> Check:
    missing = [name for name in PROGRAMS if not _which(name)]
    packages = " ".join(dict.fromkeys(PROGRAMS[name] for name in missing))
    problem = packages and f"no {', '.join(missing)}"
    detail = "Open vSwitch, mnexec and the network tools"
    return _verdict("programs", problem, f"sudo apt-get install {packages}", detail)


def _root() -> Check:
    if os.geteuid() != 0:
        problem = "" if _which("sudo") else "not root, and no sudo"
        return _verdict("root", problem, "su -c 'apt-get install sudo'", "a run asks for sudo")
    trial = [_which("unshare") or "true", "--net", "--pid", "--fork", "--mount-proc", "true"]
    refused = subprocess.run(trial, capture_output=True).returncode
    problem = "root may not make namespaces here" if refused else ""
    return _verdict("root", problem, "docker run --privileged ...", "may make namespaces")


def _switching() -> Check:
    """The userspace datapath needs tap devices, and Linux 5.6 to have its buffers raised."""
    if _has_module("openvswitch"):
        return Check("switching", True, "in the kernel")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 6):
        return Check("switching", False, "no openvswitch module, and Linux before 5.6", _MODULES)
    problem = "" if Path("/dev/net/tun").exists() else "no /dev/net/tun"
    return _verdict("switching", problem, "sudo modprobe tun", "in user space")


def _extra(name: str, module: str, without: str) -> Check:
    problem = "" if _has_module(module) else f"optional; without it {without}"
    return _verdict(name, problem, _MODULES, f"the {module} module")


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
