"""The client's end of the codec: a Flower mod that any `ClientApp` can wear.

The app sees whole models and returns whole models. The mod keeps the last model it was sent and
the rounding error of its last upload in the client's context.
"""

import math
from contextlib import suppress

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp.typing import ClientAppCallable

from flcommon import arrays, flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import Codec, changes, codec_named
from flcommon.codecs.header import CHANGE, HEADER, NEEDS_WHOLE_MODEL, is_coded
from flcommon.records import from_record, to_record

_MODEL, _RESIDUAL = "hybridflow.model", "hybridflow.residual"


def codec_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Decode the model in a coded message, and encode the update in its reply."""
    if not is_coded(message):
        return call_next(message, context)
    header = message.content.config_records[HEADER]
    codec, key = codec_named(str(header["codec"])), str(header["key"])
    model = from_record(message.content.array_records[key])
    if not header["known"]:
        context.state.pop(_RESIDUAL, None)
    if not header["whole"]:
        model = _catch_up(codec, model, context)
    if not model or changes.checksum(model) != header["checksum"]:
        return flower_internals.declined_reply(message, NEEDS_WHOLE_MODEL)
    context.state[_MODEL] = to_record(model)

    message.content = message.content.copy()
    del message.content[HEADER]
    message.content[key] = context.state.array_records[_MODEL].copy()
    reply = call_next(message, context)
    if reply.has_content() and len(reply.content.array_records) == 1:
        with suppress(ValueError):  # What is no model goes as it is; the server names the fault.
            _encode_reply(codec, reply, model, context)
    return reply


def _catch_up(codec: Codec, steps: Arrays, context: Context) -> Arrays:
    """The held model with `steps` applied; empty where there is none that they fit."""
    if _MODEL not in context.state:
        return {}
    model = from_record(context.state.array_records[_MODEL])
    for step in sorted(steps, key=int):
        if steps[step].size != changes.packed_size(codec, model):
            return {}
        model = arrays.apply_change(model, changes.unpack(codec, steps[step], model))
    return model


def _encode_reply(codec: Codec, reply: Message, base: Arrays, context: Context) -> None:
    ((key, record),) = reply.content.array_records.items()
    trained = from_record(record)
    change = arrays.change_from(base, arrays.conform(trained, base))
    if _RESIDUAL in context.state:
        residual = from_record(context.state.array_records[_RESIDUAL])
        change |= {name: change[name] + error for name, error in residual.items()}
    data = changes.pack(codec, change)
    sent = changes.unpack(codec, data, base)
    residual = {name: change[name] - sent[name] for name in arrays.weights(base)}
    if math.isfinite(arrays.norm(residual.values())):
        context.state[_RESIDUAL] = to_record(residual)
    reply.content[key] = to_record({CHANGE: data})
    reply.content[HEADER] = ConfigRecord()
