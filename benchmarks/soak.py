"""The demo on Mininet with a seeded fault every 30 s: `python -m benchmarks.soak --minutes 20`.

It passes if the run reaches the demo's target, every task is on record exactly once, and memory
and rule counts end no higher than they stood earlier.
"""

import argparse
import csv
import itertools
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from flserver.results import checkpoint
from mininet_topos import linux, sandbox
from testbed.config import load
from testbed.emulation.job import EmulationJob, User
from testbed.emulation.roles import PORT
from testbed.emulation.stack import Stack
from testbed.folder import SERVER_LOG

#: A fault acts, yields the seconds for which to let that stand, and acts again.
Fault = Callable[[Stack, random.Random], Iterator[float]]
Verdict = tuple[str, str, bool]

OUTAGE_S = 10.0
NETWORK_BOUND = [
    *("network.topology=sndlib/nobel-germany", "network.clients=15", "network.capacity_mbps=5"),
    *("model.wire_bytes=4000000", "model.width=1024", "client.compute_s=0.5"),
    *("client.slow_share=0", "network.queue_packets=50", "training.codec=int4"),
]
"""With `--relays`, so that trees pay and most faults fall into a transfer."""
GROWTH = 1.2
"""How far the last third's peak may lie above the earlier peak and still count as flat."""


def link_down(stack: Stack, rng: random.Random, times: int = 1) -> Iterator[float]:
    a, b = rng.choice(list(stack.layout.graph.edges))
    for number, up in enumerate([False, True] * times):
        yield OUTAGE_S / (2 * times - 1) if number else 0
        stack.network.set_link(a, b, up)


def link_flap(stack: Stack, rng: random.Random) -> Iterator[float]:
    return link_down(stack, rng, times=6)


def switch_reconnect(stack: Stack, rng: random.Random) -> Iterator[float]:
    stack.network.reconnect(rng.choice(list(stack.layout.graph)))
    yield 0


def controller_kill(stack: Stack, rng: random.Random) -> Iterator[float]:
    stack.controller.kill()
    stack.controller.wait()
    yield OUTAGE_S
    stack.controller = stack.start_controller()


def controller_stop(stack: Stack, rng: random.Random) -> Iterator[float]:
    return _freeze(stack.controller.pid)


def client_kill(stack: Stack, rng: random.Random) -> Iterator[float]:
    return _kill(stack, rng.choice(stack.layout.clients).name)


def client_stop(stack: Stack, rng: random.Random) -> Iterator[float]:
    return _freeze(stack.processes[rng.choice(stack.layout.clients).name].pid)


def relay_kill(stack: Stack, rng: random.Random) -> Iterator[float]:
    name = yield from _relay_at_work(stack, rng)
    yield from _kill(stack, name)


def relay_stop(stack: Stack, rng: random.Random) -> Iterator[float]:
    name = yield from _relay_at_work(stack, rng)
    yield from _freeze(stack.processes[name].pid)


def _relay_at_work(stack: Stack, rng: random.Random) -> Generator[float, None, str]:
    """Wait for a client whose children are moving data; after a while, take any client."""
    names, until = [host.name for host in stack.layout.clients], time.monotonic() + OUTAGE_S
    while time.monotonic() < until:
        yield rng.uniform(0, 2)
        for name in rng.sample(names, len(names)):
            with linux.inside(stack.network.namespace(name)):
                sockets = linux.run("ss", "-Hnti", "state", "established", "sport", str(PORT))
            idle_ms = re.findall(r"last(?:snd|rcv):(\d+)", sockets)  # `ss` leaves out a 0.
            if len(idle_ms) < 2 * sockets.count(" cwnd:") or any(int(ms) < 50 for ms in idle_ms):
                return name
    return rng.choice(names)


def server_kill(stack: Stack, rng: random.Random) -> Iterator[float]:
    server = stack.processes["server"]
    os.kill(server.pid, signal.SIGKILL)
    sandbox.wait_for(lambda: not server.alive(), "the server to die")
    stack.start("server", resume=True)
    yield 0


def connection_resets(stack: Stack, rng: random.Random) -> Iterator[float]:
    """Reset every client's connection, three times, about 5 s apart."""
    for number in range(3):
        yield rng.uniform(2.5, 7.5) if number else 0
        with linux.inside(stack.network.namespace(stack.layout.server.name)):
            killed = linux.run("ss", "--kill", "--tcp", "--no-header", "state", "established")
        if not (killed or number):
            raise linux.EmulationError("ss reset no connection: it needs CONFIG_INET_DIAG_DESTROY")


def _kill(stack: Stack, name: str) -> Iterator[float]:
    os.kill(stack.processes[name].pid, signal.SIGKILL)
    yield OUTAGE_S
    stack.start(name)


def _freeze(pid: int) -> Iterator[float]:
    os.kill(pid, signal.SIGSTOP)
    yield OUTAGE_S
    os.kill(pid, signal.SIGCONT)


RELAY_FAULTS: list[Fault] = [relay_kill, relay_stop]
FAULTS: list[Fault] = [
    *RELAY_FAULTS,
    *(link_down, link_flap, switch_reconnect, controller_kill, controller_stop),
    *(client_kill, client_stop, server_kill, connection_resets),
]


def endure(job_json: str, every_s: float, only_relays: bool = False) -> dict[str, Any]:
    """Inside the sandbox: cause faults until the run ends, and sample its size between them."""
    stack = Stack(EmulationJob.model_validate_json(job_json))
    rng = random.Random(stack.config.seed)
    # Shuffled decks, so that a short soak too meets every kind.
    deck = RELAY_FAULTS if only_relays else FAULTS
    faults = itertools.chain.from_iterable(iter(lambda: rng.sample(deck, len(deck)), None))
    caused, samples, began = [], [], time.monotonic()
    for number, fault in enumerate(faults, start=1):
        if not _runs_for(stack, began + number * every_s - time.monotonic()):
            break
        samples.append(_sizes(stack))
        print(f"{time.monotonic() - began:6.0f} s  {fault.__name__}", file=sys.stderr)
        caused.append(fault.__name__)
        if not all(_runs_for(stack, seconds) for seconds in fault(stack, rng)):
            break
    stack.conclude()
    return {"faults": caused, "samples": samples}


def _runs_for(stack: Stack, seconds: float) -> bool:
    until = time.monotonic() + seconds
    while stack.watch():
        if time.monotonic() >= until:
            return True
    return False


def _sizes(stack: Stack) -> dict[str, float]:
    clients = [stack.processes[host.name].pid for host in stack.layout.clients]
    return {
        "Server memory (MB)": _resident_mb(stack.processes["server"].pid),
        "Controller memory (MB)": _resident_mb(stack.controller.pid),
        "Largest client's memory (MB)": max(map(_resident_mb, clients)),
        "Flow rules": sum(len(stack.network.rules(switch)) for switch in stack.layout.graph),
    }


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def audit(out: Path) -> Iterator[Verdict]:
    """Hold tasks.csv against rounds.csv, and against the server's own count of tasks given."""
    tasks, rounds = (
        list(csv.DictReader((out / name).read_text().splitlines()))
        for name in ("tasks.csv", "rounds.csv")
    )
    numbers = [int(row["round"]) for row in rounds]
    yield "Rounds, each once", str(len(numbers)), numbers == list(range(1, len(numbers) + 1))

    saved = checkpoint.load(out)
    given = Counter(saved["counts"] if saved else {})
    distinct = Counter(client for client, _ in {(t["client"], t["start_s"]) for t in tasks})
    once = given == distinct and given.total() == len(tasks)
    yield "Tasks given; on record", f"{given.total()}; {len(tasks)}", once

    late = Counter(
        int(task["round"]) + int(task["staleness"])
        for task in tasks
        if task["outcome"] == "merged" and (task["mode"] == "async" or int(task["staleness"]))
    )
    merged = Counter({int(row["round"]): int(row["n_merged_late"]) for row in rounds})
    yield "Late updates accepted; merged", f"{late.total()}; {merged.total()}", late == merged


def relay_audit(out: Path) -> Iterator[Verdict]:
    """The faults must have met relayed transfers, and no sum may have failed its checksum."""
    views = map(json.loads, (out / "network.jsonl").read_text().splitlines())
    plans = [plan for view in views if (plan := view.get("relay"))]
    down, up = (sum(bool(plan[way]) for plan in plans) for way in ("download", "upload"))
    yield "Rounds with trees: down; up", f"{down}; {up}", bool(down and up)

    log = (out / SERVER_LOG).read_text()
    down, up = log.count("its child had to go direct"), log.count("the summands come direct")
    yield "Fall-backs: downloads; sums", f"{down}; {up}", bool(down or up)
    wrong = log.count("a relayed sum is wrong")
    yield "Wrong sums", str(wrong), not wrong


def flatness(samples: list[dict[str, float]]) -> Iterator[Verdict]:
    """Compare each size's peak in the last third of the run with its peak before that."""
    cut = 2 * len(samples) // 3
    for name in samples[0]:
        early, late = (max(s[name] for s in part) for part in (samples[:cut], samples[cut:]))
        yield f"{name}: early; late", f"{early:.0f}; {late:.0f}", late <= GROWTH * early


def main() -> int:
    """Soak, print the verdicts, and return 1 if any fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of training")
    parser.add_argument("--every-s", type=float, default=30, help="time between faults")
    parser.add_argument("--relays", action="store_true", help="only kill and freeze relays")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/soak"), help="a new folder")
    args = parser.parse_args()
    if args.out.exists() or 60 * args.minutes < 3 * max(args.every_s, OUTAGE_S + 5):
        parser.error("give a new --out, and --minutes enough for three faults")

    endless = ["training.rounds=100000", "training.target_accuracy=null"]
    own = [f"seed={args.seed}", f"training.max_time_s={60 * args.minutes}"]
    config = load("demo", [*endless, *own, *(NETWORK_BOUND if args.relays else ())])
    (args.out / "logs").mkdir(parents=True)
    (args.out / "config.yaml").write_text(config.to_yaml(), encoding="utf-8")
    job = EmulationJob(out=args.out.absolute(), resume=False, quiet=True, user=User.current())
    seen = sandbox.call(endure, job.model_dump_json(), args.every_s, args.relays)

    accuracy = json.loads((args.out / "summary.json").read_bytes())["final_accuracy"]
    target = load("demo").training.target_accuracy
    verdicts = [
        ("Final accuracy; target", f"{accuracy:.1%}; {target:.0%}", accuracy >= target),
        *audit(args.out),
        *(relay_audit(args.out) if args.relays else ()),
        *flatness(seen["samples"]),
    ]
    kinds = ", ".join(f"{n} {name}" for name, n in sorted(Counter(seen["faults"]).items()))
    print(f"{len(seen['faults'])} faults: {kinds}\n\n| Check | Figures | Holds |\n|---|---|---|")
    for name, figures, holds in verdicts:
        print(f"| {name} | {figures} | {'yes' if holds else 'NO'} |")
    return int(not all(holds for *_, holds in verdicts))


if __name__ == "__main__":
    sys.exit(main())
