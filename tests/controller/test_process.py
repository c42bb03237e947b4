"""The controller process with no switches: its socket, its keys and its config errors."""

import json
import shutil
import socket
from contextlib import closing

import pytest
import zmq

from controller.config import ControllerConfig, load
from hybridflow_utils.errors import InputError
from mininet_topos.sandbox import wait_for
from sdn_protocol.client import ControllerError, ZmqController
from sdn_protocol.keys import make_keys
from sdn_protocol.messages import MAX_REQUEST_BYTES
from tests.support.live_controller import LiveController
from tests.support.streams import free_port


def ports():
    return {"listen": f"tcp://127.0.0.1:{free_port()}", "openflow_port": free_port()}


def test_a_plain_req_socket_gets_an_answer_to_anything(tmp_path):
    with (
        LiveController(tmp_path, **ports()) as controller,
        zmq.Context.instance().socket(zmq.REQ) as client,
    ):
        client.rcvtimeo, client.linger = 60_000, 0
        client.connect(controller.endpoint)
        good = b'{"type": "snapshot"}'
        for frames in ([b""], [b"\xff"], [good, good], [good + b" " * MAX_REQUEST_BYTES]):
            client.send_multipart(frames)
            assert client.recv_json()["ok"] is False
        client.send(good)
        assert client.recv_json() == {"ok": True, "links": [], "hosts": {}}
        assert controller.estimate({"a": "10.0.0.2"}).unreachable == ["a"]


@pytest.mark.parametrize("framework", ["ryu", "os-ken"])
def test_curve_lets_in_only_the_allowed_keys(tmp_path, framework):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    make_keys(ours)
    make_keys(theirs)
    shutil.copy(ours / "controller.key", theirs)
    with LiveController(tmp_path, framework, keys=str(ours), **ports()) as controller:
        with closing(ZmqController(controller.endpoint, 60, ours)) as client:
            assert client.snapshot().ok

        def log_after_a_try(keys):
            client = ZmqController(controller.endpoint, 0.5, keys)
            with closing(client), pytest.raises(ControllerError):
                client.snapshot()
            return controller.log.read_text()

        log_after_a_try(None)
        wait_for(lambda: "key is not allowed" in log_after_a_try(theirs), "the refusal")


@pytest.mark.parametrize(
    ("config", "said"),
    [({"pol_interval_s": 1}, "poll_interval_s"), ({"keys": "no such folder"}, "no such folder")],
)
def test_ryu_manager_exits_2_on_a_bad_config(tmp_path, config, said):
    with LiveController(tmp_path, **config, **ports()) as controller:
        assert controller.process.wait(60) == 2
        assert said in controller.log.read_text()


def test_a_taken_openflow_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with LiveController(tmp_path, "os-ken", **ports() | {"openflow_port": port}) as controller:
            assert controller.process.wait(60) == 2
            assert f"127.0.0.1:{port}" in controller.log.read_text()


@pytest.mark.parametrize("wide", [{"listen": "tcp://0.0.0.0:5555"}, {"openflow_host": "0.0.0.0"}])
def test_nothing_is_opened_beyond_loopback_unless_insecure(tmp_path, wide):
    file = tmp_path / "config.yaml"
    file.write_text(json.dumps({"controller": wide}))
    with pytest.raises(InputError, match="insecure"):
        load(file)
    file.write_text(json.dumps({**wide, "insecure": True}))
    assert load(file).insecure


def test_a_relative_path_starts_from_the_configs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    etc = tmp_path / "etc"
    (etc / "keys").mkdir(parents=True)
    (tmp_path / "only here.crt").touch()
    tls = {"key": "tls.key", "certificate": "tls.crt", "ca": "only here.crt"}
    (etc / "c.yaml").write_text(json.dumps({"keys": "keys", "openflow_tls": tls}))
    config = load(etc / "c.yaml")
    assert (config.keys, config.openflow_tls.key) == (etc / "keys", etc / "tls.key")
    assert config.openflow_tls.ca == tmp_path / "only here.crt"


def test_a_listed_capacity_holds_both_ways():
    config = ControllerConfig(links=[{"a": 1, "b": 2, "capacity_mbps": 10}])
    assert [config.capacity_of(*link) for link in ((1, 2), (2, 1), (1, 3))] == [10, 10, 100]
