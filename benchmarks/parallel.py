"""How much faster a sweep runs on all cores than on one, and whether its tables are the same.

`python -m benchmarks.parallel [ARGUMENT]...` times `hybridflow compare` on parallel.yaml with three
seeds, from its start to its report. Any arguments go to that command.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

CONFIG = Path(__file__).with_suffix(".yaml")


def timed(cores: Sequence[int], out: Path, more: Sequence[str]) -> float:
    command = [sys.executable, "-m", "testbed", "compare", str(CONFIG), "--seeds", "1,2,3", *more]
    began = time.perf_counter()
    subprocess.run(
        ["taskset", "--cpu-list", ",".join(map(str, cores)), *command, "--quiet", f"--out={out}"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return time.perf_counter() - began


def tables(out: Path) -> dict[Path, bytes]:
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*.csv")}


def main(more: Sequence[str]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as work:
        one, every = Path(work, "one"), Path(work, "all")
        one_s, every_s = timed(cores[:1], one, more), timed(cores, every, more)
        runs, same = len(list(one.glob("*/rounds.csv"))), tables(one) == tables(every)
    print(f"| Runs | One core (s) | {len(cores)} cores (s) | Times faster | Same tables |")
    print("|--:|--:|--:|--:|---|")
    verdict = "yes" if same else "no"
    print(f"| {runs} | {one_s:.1f} | {every_s:.1f} | {one_s / every_s:.2f} | {verdict} |")
    sys.exit(not same)


if __name__ == "__main__":
    main(sys.argv[1:])
