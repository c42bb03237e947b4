"""The client against a scripted peer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from hybridflow_utils.errors import InputError
from sdn_protocol.client import ControllerError, NoReplyError, ZmqController
from sdn_protocol.keys import make_keys, require_protection


@pytest.fixture
def peer():
    with zmq.Context.instance().socket(zmq.ROUTER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.bind_to_random_port("tcp://127.0.0.1")
        yield socket


def snapshot_with(dpid):
    return b'{"ok":true,"links":[],"hosts":{"10.0.0.1":%d}}' % dpid


def test_a_late_reply_is_not_taken_for_the_next_one(peer):
    client = ZmqController(peer.last_endpoint.decode(), timeout_s=1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.snapshot)
        envelope = peer.recv_multipart()[:-1]
        client.timeout_s = 30
        with pytest.raises(NoReplyError, match="no reply"):
            first.result()
        second = pool.submit(client.snapshot)
        peer.send_multipart([*envelope, snapshot_with(1)])
        peer.send_multipart([*peer.recv_multipart()[:-1], snapshot_with(2)])
        assert second.result().hosts == {"10.0.0.1": 2}
    client.close()


@pytest.mark.parametrize(
    ("reply", "said"),
    [(b'{"ok":false,"error":"no"}', "^no$"), (b"\xff", "bad reply"), (b'{"ok":true}', "bad reply")],
)
def test_a_refusal_or_nonsense_is_a_controller_error(peer, reply, said):
    client = ZmqController(peer.last_endpoint.decode(), timeout_s=30)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.snapshot)
        peer.send_multipart([*peer.recv_multipart()[:-1], reply])
        with pytest.raises(ControllerError, match=said):
            call.result()
    client.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "eth0", "192.0.2.1", "[::]", "127.0.0.1.example"])
def test_beyond_loopback_takes_keys_or_the_word_insecure(host, tmp_path):
    with pytest.raises(InputError, match="insecure"):
        require_protection(f"tcp://{host}:5555", None, False)
    require_protection(f"tcp://{host}:5555", None, True)
    require_protection(f"tcp://{host}:5555", tmp_path, False)


def test_keys_are_private_and_never_overwritten(tmp_path):
    make_keys(tmp_path)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("*_secret")] == [0o600, 0o600]
    with pytest.raises(InputError, match="already"):
        make_keys(tmp_path)


def test_a_missing_key_is_named(tmp_path):
    with pytest.raises(InputError, match=r"trainer\.key_secret"):
        ZmqController(f"ipc://{tmp_path}/socket", keys=tmp_path)
