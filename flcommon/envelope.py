"""How a message is packed for the way through a SuperLink."""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from flcommon import flower_internals

#: The record by which `SuperLinkGrid` and the mod talk, and the mark of a flattened array record.
ENVELOPE = "hybridflow.superlink"


def flatten(record: ArrayRecord) -> ArrayRecord:
    """A whole record as one array, since Flower spends two requests on each."""
    data = flower_internals.record_to_bytes(record)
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
            plain[name] = flower_internals.record_from_bytes(record[ENVELOPE].data)
    return plain
