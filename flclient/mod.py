"""The mod that runs a stock `ClientApp` for HybridFLow on a SuperNode."""

import socket
import time

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from flclient.host import Host
from flcommon import flower_internals
from flcommon.envelope import ENVELOPE, flatten, pack, unpack

#: The node config key that states a site's address, where its route does not show it.
ADDRESS_KEY = "hybridflow-address"


def hybridflow_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """The one mod that a `ClientApp` needs. Put it first, so that other mods see plain arrays.

    Behind a SuperLink it applies the codec, tells the server this site's address and each task's
    compute time, and carries each model as one array. Any other message passes through: it is a
    stock server's, or a `Host` has decoded it already.
    """
    envelope = message.content.config_records.get(ENVELOPE)
    if envelope is None:
        return call_next(message, context)
    if "server" in envelope:
        address = context.node_config.get(ADDRESS_KEY) or _address_toward(str(envelope["server"]))
        return Message(RecordDict({ENVELOPE: ConfigRecord({"address": address})}), reply_to=message)
    started_s = time.monotonic()
    task = flower_internals.with_content(message, unpack(message.content))
    reply = Host(call_next, context).answer(task)
    assert reply
    if reply.has_content():
        reply.content = pack(reply.content, flatten)
        reply.content[ENVELOPE] = ConfigRecord({"compute-s": time.monotonic() - started_s})
    return reply


def _address_toward(server: str) -> str:
    """The address that this host's packets to `server` come from. Nothing is sent."""
    if not server:
        return ""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((server, 1))
        return str(probe.getsockname()[0])
