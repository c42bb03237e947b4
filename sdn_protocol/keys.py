"""CURVE keys for the controller's socket, and the rule on when a socket may do without them.

A key folder holds `controller.key_secret` and `allowed/*.key` for the controller, and
`trainer.key_secret` and `controller.key` for the training server.
"""

from ipaddress import ip_address
from pathlib import Path

from hybridflow_utils.errors import InputError

CONTROLLER_PUBLIC = "controller.key"
CONTROLLER_SECRET = "controller.key_secret"
TRAINER_SECRET = "trainer.key_secret"
ALLOWED = "allowed"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def require_protection(endpoint: str, keys: Path | None, insecure: bool) -> None:
    """Refuse an open socket beyond loopback, unless `insecure` asks for one."""
    scheme, _, address = endpoint.partition("://")
    if scheme not in ("tcp", "ipc") or not address:
        raise InputError(f"'{endpoint}' is neither tcp://HOST:PORT nor ipc://PATH")
    local = scheme == "ipc" or is_loopback(address.rpartition(":")[0])
    if not (local or keys or insecure):
        raise InputError(
            f"{endpoint} is beyond loopback: set 'keys' to a folder made by `hybridflow keys`, "
            "or set 'insecure' to go without encryption and authentication"
        )


def make_keys(folder: Path) -> None:
    """Write a key pair for the controller and one for a training server that it allows."""
    import zmq.auth

    if any((folder / name).exists() for name in (CONTROLLER_SECRET, TRAINER_SECRET)):
        raise InputError(f"{folder} already holds keys")
    (folder / ALLOWED).mkdir(parents=True, exist_ok=True)
    for name in (CONTROLLER_SECRET, TRAINER_SECRET):
        (folder / name).touch(mode=0o600)
    zmq.auth.create_certificates(folder, "controller")
    public, _ = zmq.auth.create_certificates(folder, "trainer")
    Path(public).rename(folder / ALLOWED / "trainer.key")


def public_key(path: Path) -> bytes:
    """Read the public key in a key file."""
    return _load(path)[0]


def key_pair(path: Path) -> tuple[bytes, bytes]:
    """Read the public and the secret key in a `.key_secret` file."""
    public, secret = _load(path)
    if secret is None:
        raise InputError(f"{path} holds no secret key")
    return public, secret


def allowed_keys(folder: Path) -> set[bytes]:
    """Read the public keys that may talk to the controller."""
    keys = {public_key(path) for path in (folder / ALLOWED).glob("*.key")}
    if not keys:
        raise InputError(f"{folder / ALLOWED} holds no *.key file, so nobody could connect")
    return keys


def _load(path: Path) -> tuple[bytes, bytes | None]:
    import zmq.auth

    try:
        return zmq.auth.load_certificate(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the key {path}: {error}") from error
