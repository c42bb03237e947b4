"""Run folders: writing the least that a report takes, and reading what a run wrote."""

import csv
import json
from pathlib import Path

import yaml

from testbed.report.results import read_results
from testbed.report.standings import rank

HOSTILE = "</script><img src=x onerror=alert(1)>$^$ é&amp;"
FORMULA = "=1+1"
ROUNDS = """\
round,end_s,duration_s,accuracy,loss,n_sync,n_async,n_merged_late
1,10,10,0.4,1,2,0,0
2,14,4,,,1,1,0
3,18,4,0.9,0.2,1,1,1
"""
TASKS = f"""\
round,client,mode,predicted_s2c_s,predicted_compute_s,predicted_c2s_s,s2c_s,compute_s,c2s_s,staleness
1,{HOSTILE},sync,1,,1,2,5,3,0
1,'{FORMULA},sync,1,,1,1,2,1,0
2,{HOSTILE},async,2,5,3,1,4,2,1
2,'{FORMULA},sync,1,2,1,1,2,1,0
3,'{FORMULA},sync,1,2,1,,,,
"""


def write_run(out, method="tuned", seed=1, time_s=18.0, curve=None, config=None, **more):
    """`curve` gives the accuracy at each round's end, and `more` adds to the summary."""
    out = Path(out)
    out.mkdir(parents=True)
    rows = [f"{n},{at_s},1,{value},1,2,0,0" for n, (at_s, value) in enumerate(curve or (), 1)]
    (out / "rounds.csv").write_text("\n".join([ROUNDS.split()[0], *rows]) if rows else ROUNDS)
    (out / "tasks.csv").write_text(TASKS, encoding="utf-8")
    summary = {"format": 1, "method": method, "seed": seed, "backend": "mininet"}
    summary |= {"target_accuracy": 0.8, "time_to_target_s": time_s, "final_accuracy": 0.9}
    (out / "summary.json").write_text(json.dumps(summary | more))
    if config:
        (out / "config.yaml").write_text(config)
    return out


def ranking():
    return rank(read_results(Path("c")).runs)


def race(**times_s):
    """Each method's times by seed. A negative one is when a run stopped short of the target."""
    for method, by_seed in times_s.items():
        for seed, time_s in enumerate(by_seed, 1):
            reached_s, accuracy = (time_s, 0.9) if time_s > 0 else (None, 0.7)
            write_run(f"c/{method}-{seed}", method, seed, reached_s, [(abs(time_s), accuracy)])
    return ranking()


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_bytes())


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_bytes())


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}
