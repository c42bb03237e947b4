"""Calling a function as root in private network, process and mount namespaces.

The kernel ends every process of a PID namespace with its first, and with them go the hosts, links
and private files. That first process holds one end of a pipe from the caller and exits when the
pipe closes, so nothing outlives the caller, however that ends.
"""

import json
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TextIO

from hybridflow_utils.errors import InputError
from mininet_topos.linux import SYSTEM_PATH, EmulationError, run

PRIVATE = Path("/run/openvswitch")
"""A folder in memory that only the sandbox sees. It also hides a system Open vSwitch's sockets."""
OUTSIDE = PRIVATE / "outside"
"""The caller's network namespace."""
UNSHARE = ("unshare", "--net", "--pid", "--mount", "--fork", "--kill-child")
SUDO = ("sudo", "-p", "Mininet needs root. Password for %p: ")

# sudo gives the sandbox a terminal of its own, so Ctrl-C may reach only that.
_PASSED_ON = (InputError, EmulationError, KeyboardInterrupt)


def call(function: Callable[..., Any], *args: Any, timeout_s: float | None = None) -> Any:
    """Return `function(*args)` from a new sandbox, through sudo unless this is root.

    The function must be importable, and its arguments and result must be JSON. It sees the
    caller's environment, folder and terminal. Its InputError or EmulationError is raised here.
    """
    spec = sys.modules[function.__module__].__spec__
    assert spec is not None, "start the program with python -m"
    job = {"target": f"{spec.name}:{function.__qualname__}", "args": args, "env": dict(os.environ)}
    answer = _exchange(json.dumps(job), timeout_s)
    if "error" in answer:
        raise _PASSED_ON[answer["error"]](answer["message"])
    return answer["result"]


def wait_for(
    condition: Callable[[], object], what: str, timeout_s: float = 60, every_s: float = 0.05
) -> None:
    """Return once `condition` holds."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise EmulationError(f"gave up waiting for {what} after {timeout_s:g} s")
        time.sleep(every_s)


def python_path() -> str:
    """A PYTHONPATH under which another process imports what this one can."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


def _exchange(job: str, timeout_s: float | None) -> dict[str, Any]:
    # sudo closes descriptors, so the sandbox opens ours again through /proc.
    far_end, near_end = os.pipe()
    with (
        os.fdopen(far_end),
        os.fdopen(near_end, "w") as caller_pipe,
        os.fdopen(os.memfd_create("job"), "w+") as job_file,
    ):
        job_file.write(job)
        job_file.flush()
        process = subprocess.Popen(_command(far_end, job_file.fileno()))
        try:
            status = process.wait(timeout_s)
        finally:
            caller_pipe.close()
            process.wait()
        if status:
            raise EmulationError(f"the emulation ended with status {status}")
        job_file.seek(0)
        return json.load(job_file)


def _command(caller_pipe: int, job_file: int) -> list[str]:
    python = [sys.executable, "-P", "-m", __name__, f"/proc/{os.getpid()}"]
    search = f"PYTHONPATH={python_path()}"
    command = [*python, str(caller_pipe), str(job_file)]
    if os.geteuid() == 0:
        return [*UNSHARE, "env", search, *command]
    # Root must leave no bytecode of its own among the user's files.
    return [*SUDO, *UNSHARE, "env", search, "PYTHONDONTWRITEBYTECODE=1", *command]


def _init(caller: Path, caller_pipe_fd: str, job_file_fd: str) -> NoReturn:
    """Be the namespace's first process: start the job, reap orphans, and end with the caller."""
    caller_pipe = os.open(caller / "fd" / caller_pipe_fd, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(caller_pipe, True)
    job_file = (caller / "fd" / job_file_fd).open("r+")
    job = json.load(job_file)
    _set_up(caller, job["env"])
    worker = os.fork()
    if worker == 0:
        _work(job, job_file)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=lambda: os.read(caller_pipe, 1) or os._exit(1), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    os._exit(abs(os.waitstatus_to_exitcode(ended[1])))


def _set_up(caller: Path, env: dict[str, str]) -> None:
    os.environ.update(env, PYTHONPATH=os.environ["PYTHONPATH"])
    os.environ["PATH"] += os.pathsep + SYSTEM_PATH
    os.environ.update(dict.fromkeys(["OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR"], str(PRIVATE)))
    PRIVATE.mkdir(exist_ok=True)
    run("mount", "-n", "-t", "tmpfs", "-o", "mode=755", "hybridflow", PRIVATE)
    OUTSIDE.touch()
    run("mount", "-n", "--no-canonicalize", "--bind", caller / "ns/net", OUTSIDE)
    run("mount", "-n", "-t", "proc", "proc", "/proc")
    run("ip", "link", "set", "lo", "up")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16_384), most_files))


def _work(job: dict[str, Any], job_file: TextIO) -> NoReturn:
    status = 1
    try:
        try:
            answer = {"result": pkgutil.resolve_name(job["target"])(*job["args"])}
        except _PASSED_ON as error:
            kind = [isinstance(error, kind) for kind in _PASSED_ON].index(True)
            answer = {"error": kind, "message": str(error)}
        job_file.seek(0)
        job_file.truncate()
        json.dump(answer, job_file)
        job_file.flush()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    _init(Path(sys.argv[1]), *sys.argv[2:])
