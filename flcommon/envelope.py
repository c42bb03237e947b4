"""How a message is packed for the way through a SuperLink."""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from flcommon import flower_internals, wire

#: The record by which `SuperLinkGrid` and the mod talk, and the mark of a flattened array record.
ENVELOPE = "hybridflow.superlink"
_SIZE_BYTES = 8


def flatten(record: ArrayRecord) -> ArrayRecord:
    """A whole record as one array, since Flower spends two requests on each.

    The arrays' bytes follow a head, since Protocol Buffers would copy them and stop at 2 GiB.
    """
    head = flower_internals.record_to_bytes(wire.strip(record))
    data = b"".join([len(head).to_bytes(_SIZE_BYTES), head, *(a.data for a in record.values())])
    return ArrayRecord({ENVELOPE: Array("uint8", (len(data),), ENVELOPE, data)})


def pack(content: RecordDict, flattener: Callable[[ArrayRecord], ArrayRecord]) -> RecordDict:
    """A copy of `content` with its array records flattened, and an empty envelope."""
    flat = {name: flattener(record) for name, record in content.array_records.items()}
    return RecordDict({**content, **flat, ENVELOPE: ConfigRecord()})


def unpack(content: RecordDict) -> RecordDict:
    """Undo `pack`, or raise `WireError`."""
    plain = RecordDict({name: record for name, record in content.items() if name != ENVELOPE})
    for name, record in content.array_records.items():
        if ENVELOPE in record:
            plain[name] = _unflatten(record[ENVELOPE].data)
    return plain


def _unflatten(data: bytes) -> ArrayRecord:
    start = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES])
    record = flower_internals.record_from_bytes(data[_SIZE_BYTES:start])
    arrays = list(record.values())
    for array, size in zip(arrays, wire.restore_shapes(arrays, len(data) - start), strict=True):
        array.data, start = data[start : start + size], start + size
    return record
