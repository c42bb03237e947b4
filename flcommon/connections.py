"""The two ends of a gRPC connection, with mutual TLS or without."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import grpc

from flcommon import frames
from flcommon.credentials import Identity, check_name
from hybridflow_utils.errors import InputError

_CALLER_OPTIONS: list[tuple[str, int | str]] = [
    *frames.GRPC_OPTIONS,
    ("grpc.http2.ping_timeout_ms", 2**31 - 1),  # The caller has time limits of its own.
    # A proxy would hide this site's address, and a retry would keep a copy of each upload.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Each channel gets a new connection, since the last may be dead without having closed.
    ("grpc.use_local_subchannel_pool", 1),
]


def dial(address: str, identity: Identity | None, certified_as: str = "") -> grpc.Channel:
    """A channel to HOST:PORT, whose certificate must name that host, or else `certified_as`."""
    if identity is None:
        return grpc.insecure_channel(address, _CALLER_OPTIONS)
    credentials = grpc.ssl_channel_credentials(
        identity.authority, identity.private_key, identity.certificate
    )
    name = [("grpc.ssl_target_name_override", certified_as)] if certified_as else []
    return grpc.secure_channel(address, credentials, [*_CALLER_OPTIONS, *name])


def listen(
    address: str,
    identity: Identity | None,
    handlers: Sequence[grpc.GenericRpcHandler],
    max_calls: int,
    silence_s: float,
) -> tuple[grpc.Server, int]:
    """A running server on HOST:PORT, and its port.

    It pings a caller that is silent: gRPC answers even while the app holds the GIL.
    """
    options = [
        *frames.GRPC_OPTIONS,
        ("grpc.so_reuseport", 0),
        ("grpc.keepalive_time_ms", round(2000 * silence_s / frames.HEARTBEATS)),
        ("grpc.keepalive_timeout_ms", round(1000 * silence_s)),
        ("grpc.http2.ping_timeout_ms", round(1000 * silence_s)),
        ("grpc.http2.max_pings_without_data", 0),
        # Or a NAT would forget a child's connection between transfers.
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    threads = ThreadPoolExecutor(max_calls, "call")
    server = grpc.server(threads, handlers, options=options, maximum_concurrent_rpcs=max_calls)
    try:
        if identity is None:
            port = server.add_insecure_port(address)
        else:
            own = [(identity.private_key, identity.certificate)]
            keys = grpc.ssl_server_credentials(own, identity.authority, require_client_auth=True)
            port = server.add_secure_port(address, keys)
    except RuntimeError as error:
        raise InputError(f"cannot listen on {address}: in use, or not this machine's") from error
    server.start()
    return server, port


def caller_address(call: grpc.ServicerContext) -> str:
    """The IP address in gRPC's `ipv4:10.0.0.2:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(call.peer().partition(":")[2]).rpartition(":")[0].strip("[]")


def check_caller(identity: Identity | None, name: str, call: grpc.ServicerContext) -> None:
    """Raise `InputError` unless the caller may go by `name`."""
    check_name(name)
    if identity and call.auth_context().get("x509_common_name") != [name.encode()]:
        raise InputError(f"its certificate was not issued to '{name}'")
