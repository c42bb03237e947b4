"""What `hybridflow client` makes of its arguments."""

import pytest
from flwr.clientapp import ClientApp

from flclient import site
from hybridflow_utils.errors import InputError
from tests.support.flower import EXAMPLE

legacy = ClientApp(client_fn=lambda context: None)
APP = "tests.support.streams:app"


@pytest.fixture
def run_config(monkeypatch):
    """The run config with which an app would be served."""
    served = []
    monkeypatch.setattr(
        "flclient.stream.serve", lambda *arguments, relay: served.append(arguments[-1])
    )
    monkeypatch.syspath_prepend(EXAMPLE)

    def join(app, text):
        site.main(str(app), "127.0.0.1:1", "a", run_config=text)
        return served.pop()

    return join


def test_the_run_config_overrides_the_apps_own(run_config, tmp_path):
    defaults = run_config(EXAMPLE, "")
    assert run_config(EXAMPLE, "out='a b'") == defaults | {"out": "a b"} != defaults
    (tmp_path / "run.toml").write_text("lr = 0.5\n")
    assert run_config(APP, str(tmp_path / "run.toml")) == {"lr": 0.5}


@pytest.mark.parametrize(
    ("app", "text", "cause"),
    [
        (EXAMPLE, "outt=1", "has no 'outt'"),
        (APP, "lr", "no key=value"),
        (APP, "lr=fast", "invalid format"),
        (APP, "missing.toml", "No such file"),
        ("tests.transport.test_site:legacy", "", "client_fn.*@app.train"),
    ],
)
def test_bad_input_is_refused_before_any_connection(run_config, app, text, cause):
    with pytest.raises(InputError, match=cause):
        run_config(app, text)
