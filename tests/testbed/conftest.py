import signal
import sys
from collections import namedtuple

import pytest

from testbed import cli

Ended = namedtuple("Ended", "status out err")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def hybridflow(monkeypatch, capsys):
    """The command, in this process. A traceback would fail the test."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybridflow", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return Ended(ending.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def plain_reports(monkeypatch):
    """Spare the drawing, which has tests of its own."""

    def write(results):
        (results.folder / "report.html").write_text("")

    monkeypatch.setattr("testbed.report.write_page", write)
