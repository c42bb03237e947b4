"""`hybridflow keys`: one folder of keys for each party of a deployment.

authority/     signs the certificates; needed only to add a site
controller/    CURVE keys, with the server's public key as the one allowed
server/        CURVE keys for the controller, and a certificate for the stream, and revoked.txt
sites/NAME/    a certificate that binds the site to its name
"""

import shutil
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from flcommon.credentials import (
    AUTHORITY,
    CERTIFICATE,
    PRIVATE_KEY,
    REVOKED,
    check_name,
    read_revoked,
)
from hybridflow_utils.errors import InputError
from sdn_protocol import keys as curve

VALID_DAYS = 3650
_ISSUER = "HybridFLow authority"
_SIGNING_ONLY = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def make(folder: Path, server_names: Sequence[str], sites: Sequence[str]) -> list[Path]:
    """Make the keys, or add `sites` to a folder that has them. Returns the new folders.

    `server_names` are the host names and addresses by which clients reach the server; without
    any, it is reached on loopback. Nothing is ever overwritten.
    """
    names = [_alternative_name(name) for name in server_names or ["localhost", "127.0.0.1"]]
    site_folders = [folder / "sites" / check_name(site) for site in dict.fromkeys(sites)]
    authority, server, controller = (folder / n for n in ("authority", "server", "controller"))
    adding = authority.exists() and bool(sites) and not server_names
    new = site_folders if adding else [authority, server, controller, *site_folders]
    if revoked := read_revoked(server).intersection(sites):
        raise InputError(f"{min(revoked)} is revoked in {server / REVOKED}: give it a new name")
    if taken := [path for path in new if path.exists()]:
        raise InputError(
            f"{taken[0]} exists, and keys are never overwritten; "
            "to add a site, name only that site, and no server"
        )
    try:
        if not adding:
            _make_authority(authority)
            _issue(server, authority, "HybridFLow server", names)
            _make_curve(controller, server)
        for site in site_folders:
            _issue(site, authority, site.name, [])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot make keys in {folder}: {error}") from error
    return new


def revoke(folder: Path, sites: Sequence[str]) -> Path:
    """Add `sites` to the server's list of the names that it shuts out. Returns that file."""
    server = folder / "server"
    path = server / REVOKED
    for site in sites:
        if not (folder / "sites" / check_name(site)).is_dir():
            raise InputError(
                f"{folder / 'sites'} has no site '{site}'; if its folder was moved away, "
                f"write the name into {path}"
            )
    new = sorted(set(sites) - read_revoked(server))
    try:
        with path.open("a+", encoding="utf-8") as file:
            file.seek(0)
            if file.read()[-1:] not in ("", "\n"):
                file.write("\n")
            file.writelines(f"{site}\n" for site in new)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from error
    return path


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        if not name.isascii() or not name.replace("-", "").replace(".", "").isalnum():
            raise InputError(f"'{name}' is neither a host name nor an IP address") from None
        return x509.DNSName(name)


def _make_authority(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    draft = _draft(_ISSUER, key, key, is_authority=True).add_extension(_SIGNING_ONLY, True)
    _save(folder, key, draft.sign(key, hashes.SHA256()))


def _issue(folder: Path, authority: Path, name: str, server_names: list[x509.GeneralName]) -> None:
    """Certify a server if it has names, or else a site. Neither can pose as the other."""
    signer = serialization.load_pem_private_key((authority / PRIVATE_KEY).read_bytes(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    use = ExtendedKeyUsageOID.SERVER_AUTH if server_names else ExtendedKeyUsageOID.CLIENT_AUTH
    draft = _draft(name, key, signer, is_authority=False)
    draft = draft.add_extension(x509.ExtendedKeyUsage([use]), False)
    if server_names:
        draft = draft.add_extension(x509.SubjectAlternativeName(server_names), False)
    _save(folder, key, draft.sign(signer, hashes.SHA256()))
    shutil.copyfile(authority / CERTIFICATE, folder / AUTHORITY)


def _draft(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    is_authority: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _ISSUER)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Sites' clocks may be behind.
        .not_valid_after(now + timedelta(days=VALID_DAYS))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )


def _save(folder: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
    pem = serialization.Encoding.PEM
    folder.mkdir(mode=0o700, parents=True)
    (folder / PRIVATE_KEY).touch(mode=0o600)
    (folder / PRIVATE_KEY).write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (folder / CERTIFICATE).write_bytes(certificate.public_bytes(pem))


def _make_curve(controller: Path, server: Path) -> None:
    """Make both parties' CURVE keys, and hand the server its share."""
    controller.mkdir(mode=0o700)
    curve.make_keys(controller)
    (controller / curve.TRAINER_SECRET).rename(server / curve.TRAINER_SECRET)
    shutil.copyfile(controller / curve.CONTROLLER_PUBLIC, server / curve.CONTROLLER_PUBLIC)
