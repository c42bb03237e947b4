"""The keys that `hybridflow keys` makes, and the stream under mutual TLS."""

import stat
from contextlib import closing

import grpc
import pytest
from click.testing import CliRunner

from flserver.grids.stream import StreamGrid
from hybridflow_utils.errors import InputError
from sdn_protocol import keys as curve
from testbed import keys
from testbed.commands import site
from tests.support import streams
from tests.support.streams import PATIENCE_S, exchange, node_of, reply_to, task


@pytest.fixture
def folder(tmp_path):
    keys.make(tmp_path / "clés à nous", ["127.0.0.1"], ["paris", "oslo"])
    return tmp_path / "clés à nous"


@pytest.fixture
def grid(folder):
    with StreamGrid("127.0.0.1:0", folder / "server") as grid:
        yield grid


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def credentials(trusting, holder=None):
    own = [(holder / name).read_bytes() for name in ("tls.key", "tls.crt")] if holder else []
    return grpc.ssl_channel_credentials((trusting / "ca.crt").read_bytes(), *own)


def assert_no_handshake(grid, channel_credentials):
    with closing(streams.RawClient(grid.address, "paris", channel_credentials)) as client:
        assert client.call.code() is grpc.StatusCode.UNAVAILABLE
    assert not grid.sites()


def test_a_site_with_its_keys_trains(grid, folder):
    streams.serve(grid.address, "paris", keys=folder / "sites/paris")
    assert exchange(grid, task(node_of(grid, "paris"))).has_content()


def test_a_site_cannot_take_anothers_name(grid, folder):
    streams.serve(grid.address, "paris", keys=folder / "sites/paris")
    node = node_of(grid, "paris")
    impostor = streams.serve(grid.address, "paris", keys=folder / "sites/oslo")
    assert "not issued to 'paris'" in str(impostor.exception(PATIENCE_S))
    assert list(grid.sites()) == [node]


def test_only_a_site_certificate_of_our_authority_is_let_in(grid, folder, tmp_path):
    keys.make(tmp_path / "other", [], ["paris"])
    ours = folder / "sites/paris"
    assert_no_handshake(grid, None)
    assert_no_handshake(grid, credentials(ours))
    assert_no_handshake(grid, credentials(ours, tmp_path / "other/sites/paris"))
    assert_no_handshake(grid, credentials(ours, folder / "server"))


def test_a_site_cannot_pose_as_the_server(folder):
    keys.make(folder, [], ["127.0.0.1"])
    with StreamGrid("127.0.0.1:0", folder / "sites/127.0.0.1") as grid:
        assert_no_handshake(grid, credentials(folder / "sites/paris", folder / "sites/paris"))


def test_missing_or_damaged_keys_are_an_input_error(folder):
    (folder / "server/tls.key").write_text("not a key")
    for wrong in (folder, folder / "server"):
        with pytest.raises(InputError, match="must hold"):
            StreamGrid("127.0.0.1:0", wrong)


def test_each_party_gets_only_its_own_secrets_in_private_files(folder):
    secrets = [*folder.rglob("tls.key"), *folder.rglob("*.key_secret")]
    assert {str(path.relative_to(folder)) for path in secrets} == {
        "authority/tls.key",
        "controller/controller.key_secret",
        "server/tls.key",
        "server/trainer.key_secret",
        "sites/oslo/tls.key",
        "sites/paris/tls.key",
    }
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    assert {stat.S_IMODE(path.parent.stat().st_mode) for path in secrets} == {0o700}
    server_key = curve.public_key(folder / "server" / curve.TRAINER_SECRET)
    assert curve.allowed_keys(folder / "controller") == {server_key}


def test_a_site_added_later_is_let_in(grid, folder):
    assert keys.make(folder, [], ["rome"]) == [folder / "sites/rome"]
    streams.serve(grid.address, "rome", keys=folder / "sites/rome")
    assert node_of(grid, "rome")


@pytest.mark.parametrize(
    ("server_names", "sites", "cause"),
    [
        (["127.0.0.1"], ["rome"], "never overwritten"),
        ([], [], "never overwritten"),
        ([], ["rome", "oslo"], "never overwritten"),
        ([], ["../rome"], "not a site name"),
        (["host:9092"], [], "neither a host name"),
    ],
)
def test_a_refused_request_changes_no_file(folder, server_names, sites, cause):
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        keys.make(folder, server_names, sites)
    assert contents(folder) == before


def test_a_revoked_site_is_shut_out_in_its_task_and_stays_out(grid, folder):
    held = streams.HeldApp()
    paris = streams.serve(grid.address, "paris", held, keys=folder / "sites/paris")
    streams.serve(grid.address, "oslo", keys=folder / "sites/oslo")
    (task_id,) = grid.push_messages([task(node_of(grid, "paris"))])
    (folder / "server/revoked.txt").write_bytes(b"\xef\xbb\xbf# lost laptop\r\n rome ")
    assert CliRunner().invoke(site.keys, [str(folder), "--revoke", "paris"]).exit_code == 0
    assert reply_to(grid, task_id).error.reason == "it is revoked"
    held.release.set()
    assert "paris is revoked" in str(paris.exception(PATIENCE_S))
    assert exchange(grid, task(node_of(grid, "oslo"))).has_content()
    with pytest.raises(InputError, match="rome is revoked"):
        keys.make(folder, [], ["rome"])

    (folder / "server/revoked.txt").write_text("paris", encoding="utf-16")
    again = streams.serve(grid.address, "paris", keys=folder / "sites/paris")
    assert "paris is revoked" in str(again.exception(PATIENCE_S))
    with pytest.raises(InputError, match="must list site names"):
        StreamGrid("127.0.0.1:0", folder / "server")


def test_a_misspelt_name_revokes_nobody(folder):
    before = contents(folder)
    with pytest.raises(InputError, match="no site 'pari'"):
        keys.revoke(folder, ["oslo", "pari"])
    assert contents(folder) == before
