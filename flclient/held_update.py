"""A site's end of a summed upload: it holds its update back until the server asks for it."""

from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from ml_dtypes import bfloat16

from flcommon import flower_internals
from flcommon.arrays import Arrays
from flcommon.codecs import Compression, changes, outline, sums
from flcommon.codecs.header import CHANGE, PLACES, SCALES, SUM, VALUES
from flcommon.records import from_array, to_array, to_record
from flcommon.summand import SUMMAND

#: In the context: the rounding error of earlier uploads; the arrays held back, those that they
#: were trained from and how they are coded; and the rounding error that their summand leaves.
RESIDUAL = "hybridflow.residual"
_HELD, _BASE, _CODING, _NEXT = (f"hybridflow.{n}" for n in ("held", "base", "coding", "next"))


def hold(
    upload: Compression, base: Arrays, trained: Arrays, context: Context
) -> tuple[ConfigRecord, np.ndarray] | None:
    """Keep what can be summed. Return its outline, and its scales followed by the other arrays."""
    owed = context.state.array_records[RESIDUAL]
    parts = outline.outline(upload, base, trained, _arrays(owed))
    if not parts:
        return None
    names = [part.name for part in parts]
    context.state[_CODING] = ConfigRecord(
        {
            **vars(upload),
            "only": [name for name in names if changes.is_codable(upload, name, base[name])],
            "lossless": [part.name for part in parts if part.is_lossless],
        }
    )
    context.state[_HELD] = to_record({name: trained.pop(name) for name in names})
    context.state[_BASE] = to_record({name: base.pop(name) for name in names})
    entries, scales = outline.to_wire(parts)
    rest = changes.pack(upload, base, trained, owed)
    return ConfigRecord(entries), np.concatenate([scales, rest])


def release(context: Context) -> None:
    """Before the next task: let the last update go, and owe what its summand rounded away."""
    if _NEXT in context.state:
        owed = context.state.array_records[RESIDUAL]
        for name in context.state[_HELD]:
            owed.pop(name, None)
        owed.update(context.state.array_records[_NEXT])
    for key in (_HELD, _BASE, _CODING, _NEXT):
        context.state.pop(key, None)


def answer(message: Message, context: Context) -> Message:
    """The held arrays: as a masked summand if the request has a key, or else coded as usual."""
    if _HELD not in context.state:
        return flower_internals.declined_reply(message, "it no longer holds its update")
    records = context.state.array_records
    base, held = _arrays(records[_BASE]), _arrays(records[_HELD])
    coding: Any = context.state[_CODING]
    request: Any = message.content[SUM]
    if "key" not in request:
        context.state.pop(_NEXT, None)
        upload = Compression(coding["codec"], coding["careful"], frozenset(coding["only"]))
        data = changes.pack(upload, base, held, records[RESIDUAL])
        release(context)
        return Message(RecordDict({CHANGE: to_record({CHANGE: data})}), reply_to=message)

    # The sum may have arrays that this site sent direct, or not at all. It adds zeros there.
    layout, shapes = sums.Layout.from_wire(request, message.content.array_records[SCALES])
    words, owed, errors = layout.zeros(shapes), _arrays(records[RESIDUAL]), ArrayRecord()
    places = {}
    for part, lanes, own in layout.cut(words, shapes):
        name, target = part.name, (request["share"], part.scales, lanes, own)
        if name not in held or part.is_lossless != (name in coding["lossless"]):
            continue
        if not part.is_lossless:
            change = outline.lossy_change(base[name], held[name], owed.get(name))
            errors[name] = to_array(sums.encode(change, *target).astype(bfloat16))
        elif len(left_out := sums.encode_lossless(base[name], held[name], *target)):
            places[name] = left_out
    context.state[_NEXT] = errors
    check = ConfigRecord({"checksum": sums.checksum(words).to_bytes(8, "little")})
    sums.add_mask(words, request["key"])
    content = RecordDict({SUM: check, SUMMAND: to_record({SUMMAND: words})})
    content[PLACES] = to_record(places)
    content[VALUES] = to_record({name: held[name].flat[own] for name, own in places.items()})
    return Message(content, reply_to=message)


def _arrays(record: ArrayRecord) -> Arrays:
    return {name: from_array(array, widen=False) for name, array in record.items()}
