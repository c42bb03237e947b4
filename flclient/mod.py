"""Running a stock `ClientApp` for HybridFLow: on a SuperNode by a mod, or in a host of ours."""

import logging
import socket
import time

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from flclient.codec_mod import codec_mod
from flcommon import flower_internals
from flcommon.envelope import ENVELOPE, flatten, pack, unpack

log = logging.getLogger(__name__)

#: The node config key that states a site's address, where its route does not show it.
ADDRESS_KEY = "hybridflow-address"


def hybridflow_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """The one mod that a `ClientApp` needs. Put it first, so that other mods see plain arrays.

    Behind a SuperLink it applies the codec, tells the server this site's address and each task's
    compute time, and carries each model as one array. Any other message passes through: it is a
    stock server's, or `answer` has decoded it already.
    """
    envelope = message.content.config_records.get(ENVELOPE)
    if envelope is None:
        return call_next(message, context)
    if "server" in envelope:
        address = context.node_config.get(ADDRESS_KEY) or _address_toward(str(envelope["server"]))
        return Message(RecordDict({ENVELOPE: ConfigRecord({"address": address})}), reply_to=message)
    started_s = time.monotonic()
    reply = codec_mod(
        flower_internals.with_content(message, unpack(message.content)), context, call_next
    )
    if reply.has_content():
        reply.content = pack(reply.content, flatten)
        reply.content[ENVELOPE] = ConfigRecord({"compute-s": time.monotonic() - started_s})
    return reply


def answer(app: ClientAppCallable, task: Message, context: Context) -> Message:
    """Run one task as a host does: through the codec, with a failure as an error reply."""
    try:
        reply = codec_mod(task, context, app)
        if not isinstance(reply, Message):
            raise TypeError(f"the app returned {type(reply).__name__}, not a Message")
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        if flower_internals.lacks_handler(reason):  # An app need not evaluate.
            log.info("%s", error)
        else:
            log.exception("the client app failed")
        return flower_internals.failed_reply(task, reason)
    return reply


def _address_toward(server: str) -> str:
    """The address that this host's packets to `server` come from. Nothing is sent."""
    if not server:
        return ""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((server, 1))
        return str(probe.getsockname()[0])
