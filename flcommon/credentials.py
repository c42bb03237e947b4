"""Who is at each end of a stream: site names and certificates."""

import logging
import re
import ssl
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hybridflow_utils.errors import InputError
from sdn_protocol.keys import require_protection

log = logging.getLogger(__name__)

AUTHORITY = "ca.crt"
CERTIFICATE = "tls.crt"
PRIVATE_KEY = "tls.key"
REVOKED = "revoked.txt"
#: The host name in every relay's certificate.
RELAY_NAME = "relay.invalid"


def check_name(name: str) -> str:
    """Refuse a site name that would not do in a certificate, a header or as a folder."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise InputError(
            f"{name[:80]!r} is not a site name: use up to 64 letters, digits, dots, dashes "
            "and underscores, and start with a letter or digit"
        )
    return name


@dataclass(frozen=True)
class Identity:
    """One end's certificate and key, and the authority that vouches for the other, as PEM."""

    authority: bytes
    certificate: bytes
    private_key: bytes

    def trusting(self, certificate: bytes) -> "Identity":
        return replace(self, authority=certificate)


def relay_identity(site: Identity) -> Identity:
    """A new key and a self-signed certificate with which a site listens, for one process.

    The server hands the certificate to the site's children, which trust no other. So the authority
    never certifies a site as a server.
    """
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, RELAY_NAME)])
    always = datetime(2000, 1, 1), datetime(9999, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(RELAY_NAME)]), False)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(site.authority, certificate.public_bytes(pem), secret)


def read_identity(address: str, keys: Path | None, insecure: bool) -> Identity | None:
    """Read the keys for a stream at `address`; None where it may do without."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"'{address}' is not HOST:PORT")
    require_protection(f"tcp://{address}", keys, insecure)
    if keys is None:
        return None
    try:
        # gRPC takes damaged files without a word, and then fails every handshake.
        ssl.create_default_context(cafile=keys / AUTHORITY).load_cert_chain(
            keys / CERTIFICATE, keys / PRIVATE_KEY
        )
        return Identity(*((keys / f).read_bytes() for f in (AUTHORITY, CERTIFICATE, PRIVATE_KEY)))
    except OSError as error:
        raise InputError(
            f"{keys} must hold {AUTHORITY}, {CERTIFICATE} and {PRIVATE_KEY} as made by "
            f"`hybridflow keys`: {error}"
        ) from error


def read_revoked(keys: Path) -> frozenset[str]:
    """The names of the sites that the server shuts out: one a line, with comments after #."""
    path = keys / REVOKED
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        return frozenset(check_name(n) for line in lines if (n := line.partition("#")[0].strip()))
    except FileNotFoundError:
        return frozenset()
    except (OSError, UnicodeError, InputError) as error:
        raise InputError(f"{path} must list site names, one a line, in UTF-8: {error}") from error


class RevokedSites:
    """A running server's `read_revoked`. Only at the start is a damaged file an error."""

    def __init__(self, keys: Path | None) -> None:
        self._keys, self._fault = keys, ""
        self._names = read_revoked(keys) if keys else frozenset()

    def read(self) -> frozenset[str]:
        """The list as it is now; the last good one while the file is damaged."""
        try:
            if self._keys:
                self._names, self._fault = read_revoked(self._keys), ""
        except InputError as error:
            if str(error) != self._fault:
                self._fault = str(error)
                log.error("the list of revoked sites stays as it was: %s", error)
        return self._names
