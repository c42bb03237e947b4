"""Time and peak memory of every command and library entry, on a small input and a large one.

`python -m benchmarks.speed [--once] [WORD]...` prints Markdown tables; words pick the rows whose
names have them. Each row is a new process, so a command's time includes its start. A quick row is
the best of five, unless `--once`. CPU time depends less than the time on what else is running.
Memory is that of the largest single process.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from testbed.doctor import why_no_emulation

COMMAND = (sys.executable, "-m", "testbed")
IDLE = (
    "client.app=benchmarks.idle_app:app",
    "client.initial_arrays=benchmarks.idle_app:initial_arrays",
    "training.target_accuracy=null",
)
SIMULATED = "network.backend=sim"
SIZES = (35, 350)
#: Each value of a sweep has two methods and five seeds.
SWEPT_VALUES = (2, 20)
QUICK_S, QUICK_TRIES, PATIENCE_S = 2.0, 5, 600.0


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_s: float
    peak_mb: float


@dataclass(frozen=True)
class Case:
    """One row. `measure` is given an empty folder."""

    name: str
    size: str
    measure: Callable[[Path], Cost]
    limit_s: float | None = None


def cost(argv: Sequence[object], status: int = 0, until: Callable[[], bool] | None = None) -> Cost:
    """Run a process to its end, or stop it once `until` holds.

    A process whose last line is two numbers has timed itself: its time and its CPU time.
    """
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, argv)), stdout=output, stderr=output)
        while until and not until():
            if process.poll() is not None or time.perf_counter() - began > PATIENCE_S:
                process.kill()
                output.seek(0)
                raise SystemExit(f"{argv} never got ready:\n{output.read()}")
            time.sleep(0.01)
        ready_s = time.perf_counter() - began
        if until:
            process.terminate()
        _, ending, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(ending)
        seconds = ready_s if until else time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if not until and process.returncode != status:
        raise SystemExit(f"{argv} ended with status {process.returncode}:\n{text}")
    cpu_s = usage.ru_utime + usage.ru_stime
    with contextlib.suppress(ValueError, IndexError):
        seconds, cpu_s = map(float, text.splitlines()[-1].split())
    return Cost(seconds, cpu_s, usage.ru_maxrss / 1e3)


def python(setup: str, statement: str) -> Cost:
    """The time of one statement, imports and set-up aside."""
    lines = [
        "import time; from pathlib import Path",
        setup,
        "began, cpu_s = time.perf_counter(), time.process_time()",
        statement,
        "print(time.perf_counter() - began, time.process_time() - cpu_s)",
    ]
    return cost([sys.executable, "-c", "\n".join(lines)])


def _make(statement: str) -> None:
    """Write an input from another process, since a child's peak memory starts from its parent's."""
    python("import json; from benchmarks.made_up import *", statement)


def _command(*arguments: str, status: int = 0) -> Callable[[Path], Cost]:
    return lambda work: cost([*COMMAND, *(a.replace("DIR", str(work)) for a in arguments)], status)


def _plan(switches: int, relay: bool, work: Path) -> Cost:
    file = work / "snapshot.json"
    _make(f"Path({str(file)!r}).write_text(json.dumps(snapshot(layout_of({switches}), {relay})))")
    return cost([*COMMAND, "plan", file])


def _report(switches: int, rounds: int, work: Path) -> Cost:
    _make(f"write_run(Path({str(work / 'run')!r}), layout_of({switches}), {rounds})")
    return cost([*COMMAND, "report", work / "run"])


def _sweep_report(values: int, work: Path) -> Cost:
    _make(f"write_sweep(Path({str(work)!r}), {values})")
    return cost([*COMMAND, "report", work])


def _revoke(sites: int, work: Path) -> Cost:
    cost([*COMMAND, "keys", work, *(f"--site=s{number}" for number in range(sites))])
    return cost([*COMMAND, "keys", work, "--revoke=s0"])


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _controller(work: Path) -> Cost:
    settings = {"listen": f"ipc://{work}/socket", "openflow_port": _free_port()}
    (work / "config.yaml").write_text(json.dumps(settings))
    return cost([*COMMAND, "controller", work / "config.yaml"], until=(work / "socket").exists)


def _client(options: Sequence[str], work: Path) -> Cost:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)

        def has_called() -> bool:
            with contextlib.suppress(BlockingIOError), listener.accept()[0]:
                return True
            return False

        server = f"127.0.0.1:{listener.getsockname()[1]}"
        site = ["client", "benchmarks.idle_app:app", "--server", server, "--name", "a"]
        return cost([*COMMAND, *site, *options], until=has_called)


def _emulated_e1(work: Path) -> Cost:
    """The header of rounds.csv is written as the first round begins."""
    network = ["network.topology=gabriel/15/9", "network.clients=15", "network.backend=mininet"]
    argv = [*COMMAND, "run", "demo", *network, "--out", work]
    return cost(argv, until=(work / "rounds.csv").exists)


def _simulated(method: str, switches: int, rounds: int, work: Path) -> Cost:
    overrides = [*IDLE, f"method={method}", f"training.rounds={rounds}"]
    overrides += [f"network.topology=gabriel/{switches}/0", f"network.clients={switches}"]
    setup = (
        f"from testbed import config, simulation\nexperiment = config.load('e3-small', {overrides})"
    )
    return python(setup, f"simulation.run(experiment, Path({str(work)!r}), quiet=True)")


def _load(switches: int, work: Path) -> Cost:
    network = [f"network.topology=gabriel/{switches}/0", f"network.clients={switches}"]
    setup = "import mininet_topos.topology; from testbed.config import load"
    return python(setup, f"load('demo', {network})")


def _sweep_check(values: int, work: Path) -> Cost:
    """What `compare` does before its first run."""
    sweep = {"network.capacity_mbps": list(range(1, values + 1))}
    setup = "from testbed.config import load; from testbed.sweep import expand; load('demo')"
    return python(setup, f"expand('demo', [], ['tuned', 'smartflow'], range(5), {sweep})")


def _on_finished_sweep(call: str, values: int, work: Path) -> Cost:
    _make(f"write_sweep(Path({str(work)!r}), {values})")
    setup = (
        "from testbed.compare import compare; from testbed.report import results_table\n"
        f"from benchmarks.made_up import sweep_of; out, sweep = {str(work)!r}, sweep_of({values})"
    )
    return python(setup, call)


def _network(writer: str, size: int, work: Path) -> Cost:
    """Check a config whose network `writer` has put into files."""
    _make(f"{writer}(Path({str(work)!r}), {size})")
    setup = "from testbed.config import load; load('demo')"
    return python(setup, f"load({str(work / 'config.yaml')!r})")


def _image_folder(images: int, work: Path) -> Cost:
    _make(f"write_images(Path({str(work / 'images')!r}), {images})")
    setup = (
        f"import os; os.environ.update(HF_HOME={str(work)!r}, HF_HUB_OFFLINE='1')\n"
        "import datasets; from flclient.workloads import config, data"
    )
    return python(setup, f"data.load(config.DataConfig(path={str(work / 'images')!r}))")


def _partition(clients: int, work: Path) -> Cost:
    setup = (
        "from flserver.partition import partition\n"
        f"times = {{str(n): 1.0 + n * n % 97 for n in range({clients})}}"
    )
    return python(setup, "partition(times, dict.fromkeys(times, 1.0), lam=0.35, k_min=1)")


def commands() -> Iterator[Case]:
    yield Case("hybridflow --help", "", _command("--help"), 0.5)
    yield Case("hybridflow doctor", "", _command("doctor"), 0.5)
    yield Case("a config error", "key", _command("run", "e1", "training.round=1", status=2), 0.5)
    mistake = _command("run", "e1", "training.options.x=1", status=2)
    yield Case("a config error", "method's option", mistake, 0.5)
    for switches, limit_s in zip(SIZES, (0.5, None), strict=True):
        size = f"{switches} switches"
        yield Case("hybridflow plan", size, partial(_plan, switches, False), limit_s)
        yield Case("hybridflow plan, with trees", size, partial(_plan, switches, True))
    for sites in SIZES:
        keys = _command("keys", "DIR", *(f"--site=s{number}" for number in range(sites)))
        yield Case("hybridflow keys", f"{sites} sites", keys)
        yield Case("hybridflow keys --revoke", f"{sites} sites", partial(_revoke, sites))
    yield Case("hybridflow controller", "until it listens", _controller)
    yield Case("hybridflow client", "until it connects", partial(_client, []))
    relay = partial(_client, [f"--relay=127.0.0.1:{_free_port()}"])
    yield Case("hybridflow client --relay", "until it connects", relay)
    yield Case("hybridflow run", "demo, simulated", _command("run", "demo", SIMULATED, "--out=DIR"))
    if not why_no_emulation():
        yield Case("hybridflow run", "demo on Mininet", _command("run", "demo", "--out=DIR"), 180)
        yield Case("hybridflow run", "E1's network on Mininet, until it trains", _emulated_e1, 20)
    race = _command("compare", "demo", SIMULATED, "--methods=tuned,hybridflow", "--out=DIR")
    yield Case("hybridflow compare", "demo, simulated, 2 methods", race)
    for clients, rounds in zip(SIZES, (100, 1000), strict=True):
        size = f"{clients} clients, {rounds} rounds"
        yield Case("hybridflow report", size, partial(_report, clients, rounds))
    for values in SWEPT_VALUES:
        size = f"{10 * values} runs"
        yield Case("hybridflow report, of a sweep", size, partial(_sweep_report, values))


def library() -> Iterator[Case]:
    for values in SWEPT_VALUES:
        runs = f"{10 * values} runs"
        yield Case("compare, checking a sweep", runs, partial(_sweep_check, values))
        for name, call in (
            ("compare, of a finished sweep", "compare('demo', out=out, **sweep)"),
            ("results_table, of a sweep", "results_table(out)"),
        ):
            yield Case(name, runs, partial(_on_finished_sweep, call, values))
    for name, writer, unit, sizes in (
        ("reading an edge list", "write_edge_list", "switches", (35, 3500)),
        ("reading a trace", "write_trace", "rows", (1000, 100_000)),
        ("reading events", "write_events", "events", (10, 1000)),
    ):
        for count in sizes:
            yield Case(name, f"{count:,} {unit}", partial(_network, writer, count))
    for count in (500, 5000):
        yield Case("reading an image folder", f"{count:,} images", partial(_image_folder, count))
    for size in SIZES:
        yield Case("testbed.config.load", f"{size} switches", partial(_load, size))
    for size in SIZES:
        yield Case("flserver.partition", f"{size} clients", partial(_partition, size))
    for method in ("tuned", "hybridflow"):
        name = f"simulator, {method}, no training"
        yield Case(name, "E3, 100 rounds", partial(_simulated, method, 35, 100), 20)
        yield Case(
            name, "350 switches and clients, 10 rounds", partial(_simulated, method, 350, 10)
        )
        yield Case(
            name, "500 switches and clients, 1 round", partial(_simulated, method, 500, 1), 10
        )


def best_of(case: Case, tries: int) -> Cost:
    """Measure a case; a quick one several times, since its noise is large."""
    costs: list[Cost] = []
    for _ in range(tries):
        with tempfile.TemporaryDirectory() as work:
            costs.append(case.measure(Path(work)))
        if costs[0].seconds > QUICK_S:
            break
    return min(costs, key=lambda one: one.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--once", action="store_true")
    args = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return not args.words or any(word in name for word in args.words)

    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    print("| What | Size | Time (s) | CPU (s) | Target (s) | Peak memory (MB) |")
    print("|---|---|--:|--:|--:|--:|")
    for case in (*commands(), *library()):
        if is_wanted(case.name):
            spent = best_of(case, 1 if args.once else QUICK_TRIES)
            missed = case.limit_s is not None and spent.seconds > case.limit_s
            target = "" if case.limit_s is None else f"{case.limit_s:g}" + ", missed" * missed
            times = f"{spent.seconds:.3g}", f"{spent.cpu_s:.3g}"
            cells = (case.name, case.size, *times, target, f"{spent.peak_mb:.0f}")
            print(f"| {' | '.join(cells)} |", flush=True)
    if is_wanted("server and codec"):
        print(flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.server"], check=True)


if __name__ == "__main__":
    main()
