"""Sets up the framework's OpenFlow listener: its address, and TLS."""

import logging
import socket
import ssl
from typing import Any

from controller.config import ControllerConfig, Tls
from controller.framework import load
from hybridflow_utils.errors import InputError

log = logging.getLogger(__name__)

HANDSHAKE_S = 5.0


def configure(config: ControllerConfig) -> None:
    """Apply the config before the listener starts. A flag given to `ryu-manager` still wins."""
    channel = load("controller.controller")
    host = config.openflow_host.replace("localhost", "127.0.0.1")
    channel.CONF.set_default("ofp_listen_host", host)
    # With no port named, the framework listens on 6653 and on the older 6633.
    if "openflow_port" in config.model_fields_set:
        channel.CONF.set_default("ofp_tcp_listen_port", config.openflow_port)
    _check_free(
        channel.CONF.ofp_listen_host, channel.CONF.ofp_tcp_listen_port or config.openflow_port
    )
    if config.openflow_tls:
        _require_tls(channel, _context(config.openflow_tls))


def _check_free(host: str, port: int) -> None:
    """Eventlet would share a taken port with another controller, each getting some switches."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(f"openflow_port: cannot listen on {host}:{port}: {error}") from error


def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key)
        context.load_verify_locations(tls.ca)
    except OSError as error:
        raise InputError(
            f"openflow_tls: cannot use {tls.key}, {tls.certificate} and {tls.ca}: {error}"
        ) from error
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def _require_tls(channel: Any, context: ssl.SSLContext) -> None:
    """Wrap each connection here: Ryu's own TLS option drops its keys after the first switch."""
    serve = channel.datapath_connection_factory

    def serve_securely(plain: socket.socket, address: tuple[str, int]) -> None:
        plain.settimeout(HANDSHAKE_S)
        try:
            secure = context.wrap_socket(plain, server_side=True)
        except OSError as error:
            log.warning("refused a switch at %s: %s", address[0], error)
            plain.close()
        else:
            serve(secure, address)

    channel.datapath_connection_factory = serve_securely
