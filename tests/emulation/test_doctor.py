"""The doctor names each problem with the command that fixes it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from testbed import doctor


@pytest.mark.emulation
def test_a_machine_that_runs_these_tests_can_emulate():
    assert doctor.why_no_emulation() is None


def test_missing_programs_are_named_with_their_packages(monkeypatch):
    which = doctor._which
    gone = {"ovs-vswitchd", "ovs-vsctl", "tc"}
    monkeypatch.setattr(doctor, "_which", lambda name: None if name in gone else which(name))
    check = next(check for check in doctor.checks() if check.name == "programs")
    assert not check.ok
    assert "ovs-vswitchd" in check.detail
    assert "openvswitch-switch iproute2" in check.fix
    assert check.fix in doctor.why_no_emulation()


def test_a_user_with_no_sudo_cannot_emulate(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(doctor, "_which", lambda name: None if name == "sudo" else name)
    assert "no sudo" in doctor.why_no_emulation()


def test_other_systems_are_sent_to_the_simulator(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "network.backend=sim" in doctor.why_no_emulation()


def test_the_doctor_imports_nothing_heavy():
    script = "import sys, testbed.doctor as d; d.checks(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "flwr", "networkx", "numpy", "mininet", "os_ken"} & set(loaded)


@pytest.mark.parametrize("level", ["final", "candidate"])
def test_only_a_final_release_of_python_passes(monkeypatch, level):
    version = SimpleNamespace(releaselevel=level)
    python = SimpleNamespace(version_info=version, platform="darwin", executable=sys.executable)
    monkeypatch.setattr(doctor, "sys", python)
    check = next(check for check in doctor.checks() if check.name == "Python")
    assert (check.ok, "uv python install" in check.fix) == (level == "final", level != "final")


@pytest.mark.parametrize(
    ("name", "level", "refusal"),
    [
        ("python", "final", ""),
        ("python", "candidate", "./python will not do"),
        (".venv/bin/python", "candidate", "The Python in .venv will not do"),
    ],
)
def test_make_takes_only_a_final_release_of_python(tmp_path, name, level, refusal):
    for folder in ("packaging", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    script = shutil.copy(Path(__file__).parents[2] / "packaging/make-venv", tmp_path / "packaging")
    # A Python of that release, whose venv is a copy of itself and whose pip installs nothing.
    (tmp_path / name).write_text(
        f"#!{sys.executable}\nimport shutil, sys\nsys.version_info = (3, 11, 0, {level!r}, 1)\n"
        "if sys.argv[1] == '-c': exec(sys.argv[2])\n"
        "elif sys.argv[2] == 'venv': shutil.copy(sys.argv[0], '.venv/bin/python')\n"
        "else: print(*sys.argv[2:])\n"
    )
    (tmp_path / name).chmod(0o755)
    (tmp_path / "pyproject.toml").write_text("torch==1")
    env = os.environ | {"PYTHON": "./python"}
    done = subprocess.run([script], env=env, capture_output=True, text=True)
    assert (done.returncode, "install -r" in done.stdout) == (bool(refusal), not refusal)
    assert refusal in done.stderr and ("uv python install" in done.stderr) == bool(refusal)
