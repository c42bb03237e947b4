"""A site's commands use nothing that Windows lacks."""

import os
import subprocess
import sys
from pathlib import Path

from flserver.grids.stream import StreamGrid
from hybridflow_utils.files import write_atomic
from tests.support import streams

#: Runs `hybridflow` with the Unix-only names hidden from this project's code. The libraries keep
#: them, since they go by the platform.
WITHOUT_UNIX = """
import builtins, ctypes, os, signal, socket, sys

OURS = ("testbed", "hybridflow_utils", "sdn_protocol", "controller", "flclient", "flcommon",
        "flserver", "mininet_topos", "netsim")
MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"}
NAMES = {
    os: "O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown fchmod fchown fdatasync fork getegid geteuid "
        "getgid getgroups getloadavg getuid killpg mkfifo nice pread pwrite register_at_fork "
        "sched_getaffinity setsid statvfs sysconf uname",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pause setitimer",
    socket: "AF_UNIX MSG_DONTWAIT SO_REUSEPORT TCP_CORK TCP_USER_TIMEOUT",
}

def called_by_us():
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in OURS

def hide(module, hidden):
    def look_up(name):
        if name not in hidden or called_by_us():
            raise AttributeError(f"module {module.__name__} has no attribute {name}")
        return hidden[name]
    module.__getattr__ = look_up

def guarded_import(name, *args, real=__import__, **options):
    if name in MODULES and called_by_us():
        raise ModuleNotFoundError(name)
    return real(name, *args, **options)

def guarded_library(self, name, *args, **options):
    if called_by_us():
        raise OSError("there is no libc")
    real_library(self, name, *args, **options)

for module, names in NAMES.items():
    hide(module, {name: vars(module).pop(name) for name in names.split() if name in vars(module)})
real_library = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = guarded_library
builtins.__import__ = guarded_import

from testbed.cli import main
main()
"""
ROOT = Path(__file__).parents[2]


def start(*arguments):
    command = [sys.executable, "-c", WITHOUT_UNIX, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT)


def test_help():
    assert start("--help").wait(streams.PATIENCE_S) == 0


def test_a_site_makes_keys_joins_and_trains(tmp_path):
    assert start("keys", tmp_path, "--site", "a").wait(streams.PATIENCE_S) == 0
    address = f"127.0.0.1:{streams.free_port()}"
    options = ["--server", address, "--name", "a", "--keys", tmp_path / "sites/a"]
    client = start("client", "tests.support.streams:app", *options)
    try:
        with StreamGrid(address, keys=tmp_path / "server") as grid:
            streams.until(lambda: grid.sites() or client.poll() is not None)
            assert client.poll() is None
            reply = streams.exchange(grid, streams.task(streams.node_of(grid, "a")))
        assert reply.content["arrays"]["w0"].numpy().tolist() == [1] * 4
        assert client.wait(streams.PATIENCE_S) == 0
    finally:
        client.kill()


def test_a_file_is_synced_while_open_for_writing(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(os, "fsync", lambda handle: written.append(os.write(handle, b"")))
    write_atomic(tmp_path / "a", "text")
    assert written and (tmp_path / "a").read_text() == "text"
