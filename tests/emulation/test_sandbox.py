"""The sandbox is private, reports errors, and ends with its caller."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hybridflow_utils.errors import InputError
from mininet_topos import sandbox
from mininet_topos.linux import EmulationError
from tests.support.emulation import descendants, isolated, network, running

pytestmark = pytest.mark.emulation

ROOT = Path(__file__).parents[2]


def look_around(word):
    return [word, os.getuid(), os.getppid(), os.environ["MARK"], socket.if_nameindex()[0][1]]


def test_a_function_runs_as_root_in_namespaces_of_its_own(monkeypatch):
    monkeypatch.setenv("MARK", "é $(x)")
    assert isolated(look_around, "a 'b'") == ["a 'b'", 0, 1, "é $(x)", "lo"]


def fail(kind):
    raise {"input": InputError, "bug": KeyError}[kind]("the cause")


def test_errors_reach_the_caller(capfd):
    with pytest.raises(InputError, match="the cause"):
        isolated(fail, "input")
    assert not capfd.readouterr().err
    with pytest.raises(EmulationError, match="status 1"):
        isolated(fail, "bug")
    assert "KeyError" in capfd.readouterr().err


def linger():
    network([(1, 2)], {"left": 1, "right": 2})
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("up", flush=True)
    time.sleep(600)


def machine_state():
    limits = ["net/core/wmem_default", "net/core/wmem_max", "fs/file-max", "kernel/pty/max"]
    return socket.if_nameindex(), [Path("/proc/sys", name).read_text() for name in limits]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_nothing_outlives_the_caller(blow):
    before = machine_state()
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from tests.emulation.test_sandbox import *; isolated(linger)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE
    ) as caller:
        assert caller.stdout.readline() == b"up\n"
        started, during = descendants(caller.pid), machine_state()
        caller.send_signal(blow)
    assert {"ovs-vswitchd", "ovsdb-server", "bash"} <= set(started.values())
    sandbox.wait_for(lambda: not any(map(running, started)), "every process to end")
    assert before == during == machine_state()
    assert not sandbox.OUTSIDE.exists()
