import json
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import cli
from testbed.commands import arguments

#: Two ways from switch 1 to switch 3: a direct one that is nearly full, and a free one through 2.
SNAPSHOT = {
    "links": [
        {"src": src, "dst": dst, "capacity_mbps": 100, "used_mbps": used, "latency_ms": 2}
        for a, b, used in ((1, 3, 98), (1, 2, 0), (2, 3, 0))
        for src, dst in ((a, b), (b, a))
    ],
    "hosts": {"10.0.0.1": 1, "10.0.0.2": 3},
    "model_bytes": 1_000_000,
    "server": "10.0.0.1",
    "clients": {"é": "10.0.0.2", "lost": "10.0.0.9"},
}


@pytest.fixture(autouse=True)
def snapshot_file(own_folder):
    Path("state.json").write_text(json.dumps(SNAPSHOT, ensure_ascii=False), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("options", "path"), [([], [1, 2, 3]), (["--scheduler", "Shortest"], [1, 3])]
)
def test_plan_prints_the_estimate_reply(hybridflow, options, path):
    ended = hybridflow("plan", "state.json", *options)
    reply = json.loads(ended.out)
    assert (ended.status, reply["ok"], reply["unreachable"]) == (0, True, ["lost"])
    assert reply["paths"] == {"é": {"s2c": path, "c2s": path[::-1]}}
    assert min(reply["estimates"]["é"]) > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run demp", "did you mean 'demo'?"),
        ("run missing.yaml", "missing.yaml: no such file"),
        ("run ~nobody-here/x.yaml", "~nobody-here/x.yaml: no such file"),
        ("run .", "Is a directory"),
        ("run demo rounds", "key=value"),
        ("run demo network.backend=sim --out state.json", "cannot be a run's folder"),
        ("run demo --outt x", "--out"),
        ("compare demo --methods tuned,fedasink --out x", "did you mean 'fedasync'?"),
        ("compare demo --methods tuned --seeds 1,two --out x", "seed: should be"),
        ("compare demo --methods , --out x", "--methods is empty"),
        ("compare demo training.options.lam=1 --methods hybridflow,shortest --out x", "shortest"),
        ("plan missing.json", "missing.json: No such file"),
        ("plan bad.yaml", "bad.yaml: is not JSON"),
        ("plan partial.json", "partial.json: model_bytes: is required"),
        ("plan absurd.json", "absurd.json: links.0.capacity_mbps: should be"),
        ("plan state.json --scheduler gredy", "did you mean 'greedy'?"),
        ("controller bad.yaml", "did you mean 'listen'?"),
        ("report missing", "missing: is not a folder"),
        ("report .", "holds no rounds.csv"),
        ("keys k --server not/a/name", "neither a host name"),
        ("client nowhere --server 127.0.0.1:1 --name a", "nowhere"),
    ],
)
def test_a_mistake_is_exit_2_with_its_cause_and_leaves_nothing(hybridflow, arguments, words):
    Path("bad.yaml").write_text("lisen: ipc://x")
    Path("partial.json").write_text(json.dumps({"links": [], "hosts": {}}))
    Path("absurd.json").write_text(json.dumps(SNAPSHOT).replace(": 100,", ": 1e300,", 1))
    before = set(Path().iterdir())
    ended = hybridflow(*arguments.split())
    assert (ended.status, ended.out) == (2, "")
    assert words in ended.err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "status", "spared"),
    [
        ("--help", 0, {"numpy", "pydantic"}),
        ("doctor", 0, {"numpy", "pydantic"}),
        ("plan state.json", 0, set()),
        ("run e1 training.round=1", 2, {"numpy", "networkx"}),
        ("run e1 training.options.x=1", 2, {"networkx"}),
    ],
)
def test_the_quick_commands_import_nothing_heavy(arguments, status, spared):
    command = [sys.executable, "-X", "importtime", "-m", "testbed", *arguments.split()]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert (ended.returncode, "click" in imported) == (status, True)
    assert not imported & {"torch", "flwr", "pandas", "matplotlib", "ortools", *spared}


def test_a_missing_extra_is_named(hybridflow, monkeypatch):
    monkeypatch.setattr(arguments, "find_spec", lambda name: None if name == "torch" else name)
    ended = hybridflow("run", "demo")
    assert ended.status == 1
    assert "needs torch" in ended.err and ".[train]" in ended.err


def test_doctor_gives_the_fix_for_a_problem(hybridflow, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    ended = hybridflow("doctor")
    assert ended.status == 0
    assert "apt-get install mininet" in ended.out and "cannot emulate" in ended.out


def test_keys_prints_the_folders_that_it_made(hybridflow):
    made = hybridflow("keys", "k", "--server", "10.0.0.1", "--site", "a").out.split()
    assert "k/sites/a" in made
    assert all(any(Path(folder).iterdir()) for folder in made)


def test_the_reference_page_has_every_command_and_option():
    page = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text(encoding="utf-8")
    for name, command in cli.cli.commands.items():
        section = page.partition(f"## `hybridflow {name}")[2].partition("\n## ")[0]
        options = [o for parameter in command.params for o in parameter.opts if o.startswith("--")]
        assert section and all(option in section for option in options), name
