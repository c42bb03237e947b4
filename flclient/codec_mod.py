"""The client's end of the codec: a Flower mod for any `ClientApp`.

The app sees whole models and returns whole models. The mod keeps the last model it was sent and
the rounding error of its last upload in the client's context.
"""

from contextlib import suppress

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable

from flclient import held_update
from flclient.held_update import RESIDUAL
from flcommon import arrays, flower_internals, memory
from flcommon.arrays import Arrays
from flcommon.codecs import ALLOWED_KEY, NONE, Compression, changes
from flcommon.codecs.header import (
    CHANGE,
    HEADER,
    NEEDS_WHOLE_MODEL,
    SUM,
    Header,
    asks_for_held_update,
    is_coded,
)
from flcommon.records import copy_of, from_record, model_key, to_bfloat16, to_record

_MODEL = "hybridflow.model"
#: Models that a task needs beside the one that has arrived: the app's own, and its reply.
_MODELS_NEEDED = 2


def codec_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Decode the model in a coded message, and encode the update in its reply."""
    if asks_for_held_update(message):
        return held_update.answer(message, context)
    if not is_coded(message):
        if message.metadata.message_type.startswith(MessageType.TRAIN):
            held_update.release(context)
            context.state.pop(_MODEL, None)
            context.state.pop(RESIDUAL, None)
        return call_next(message, context)
    header = Header.from_record(message.content.config_records[HEADER])
    allowed = str(context.node_config.get(ALLOWED_KEY, "")).replace(",", " ").split()
    download, upload = (
        Compression.from_peer(codec, header.careful, allowed, header.only)
        for codec in (header.download_codec, header.upload_codec)
    )
    if header.trains:
        held_update.release(context)
    model = from_record(message.content.array_records[header.key])
    if not header.whole:
        model = _catch_up(download, model, context, header.trains)
    elif lack := memory.shortage(_MODELS_NEEDED * arrays.size_bytes(model)):
        return flower_internals.declined_reply(message, f"training this model {lack}")
    if not model or changes.checksum(model) != header.checksum:
        return flower_internals.declined_reply(message, NEEDS_WHOLE_MODEL)
    record = to_record(model)
    if header.trains:
        context.state[_MODEL] = record
        if not header.known or upload.codec == NONE:
            context.state.pop(RESIDUAL, None)

    given = to_bfloat16(record, header.bfloat16)
    message.content = message.content.copy()
    del message.content[HEADER]
    summed = message.content.pop(SUM, None) is not None
    message.content[header.key] = copy_of(given)
    reply = call_next(message, context)
    if header.trains and reply.has_content():
        with suppress(ValueError):  # What is no model goes as it is; the server names the fault.
            _encode_reply(upload, reply, header.key, from_record(given), context, summed)
    return reply


def _catch_up(download: Compression, steps: Arrays, context: Context, replace: bool) -> Arrays:
    """The held model with `steps` applied; empty where there is none that they fit."""
    if _MODEL not in context.state:
        return {}
    model = from_record(context.state.array_records[_MODEL])
    if replace:
        del context.state[_MODEL]
    try:
        for step in sorted(steps, key=int):
            changes.unpack_into(model, download, steps[step])
    except ValueError:
        return {}
    return model


def _encode_reply(
    upload: Compression, reply: Message, sent_key: str, base: Arrays, context: Context, summed: bool
) -> None:
    content = reply.content = reply.content.copy()
    key = model_key(content, sent_key)
    sent = from_record(content.array_records[key])
    if upload.codec == NONE and not (summed and _keeps_form(sent, base)):
        content[HEADER] = ConfigRecord()
        return
    trained = arrays.conform(sent, base)
    owed = context.state.array_records.setdefault(RESIDUAL, ArrayRecord())
    if summed and (held := held_update.hold(upload, base, trained, context)):
        content[SUM], data = held
    else:
        data = changes.pack(upload, base, trained, owed)
    content[key] = to_record({CHANGE: data})
    content[HEADER] = ConfigRecord({"key": key})


def _keeps_form(sent: Arrays, base: Arrays) -> bool:
    """Whether FedAvg's mean of such replies has the names, shapes and types of a mean of `base`."""
    return list(sent) == list(base) and all(
        new.shape == old.shape
        and np.can_cast(new.dtype, old.dtype)
        and np.result_type(new, 1.0) == np.result_type(old, 1.0)
        for new, old in zip(sent.values(), base.values(), strict=True)
    )
