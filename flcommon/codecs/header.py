"""The record by which the two ends of the codec talk."""

from dataclasses import asdict, dataclass
from typing import Any

from flwr.app import ConfigRecord, Message

#: The record that marks a coded message. In a reply it is empty, or names the coded record.
HEADER = "hybridflow.codec"
#: The reason in the reply of a client whose model is not the one the server takes it to hold.
NEEDS_WHOLE_MODEL = "hybridflow: send the whole model"
#: The one array of a coded reply.
CHANGE = "change"
#: The config record of a summed upload. In a task it asks for an outline in place of the update,
#: and in the reply it is that outline. In a message with no `HEADER` it asks for the update.
SUM = "hybridflow.sum"
#: The record, and its one array, with a sum's common scales.
SCALES = "scales"
#: The records beside a summand's checksum: for each array, where its patches go, and their values.
PLACES, VALUES = "places", "values"


@dataclass(frozen=True)
class Header:
    """What a coded task says of itself."""

    #: The array record that is meant. It is the `whole` model, or steps to apply in order.
    key: str
    whole: bool
    #: Of the model that it should yield.
    checksum: int
    download_codec: str
    upload_codec: str
    careful: bool
    #: Whether the client's last upload was merged. If not, the client drops its residual.
    known: bool
    #: False for an evaluation, after which the client holds the model that it held before.
    trains: bool
    #: The arrays that the app takes as bfloat16.
    bfloat16: list[str]
    #: The arrays of the upload that may be rounded, as in `Compression`.
    only: frozenset[str] | None = None

    def record(self) -> ConfigRecord:
        entries = asdict(self)
        only = entries.pop("only")
        return ConfigRecord(entries if only is None else entries | {"only": sorted(only)})

    @classmethod
    def from_record(cls, record: ConfigRecord) -> "Header":
        entries: dict[str, Any] = dict(record)
        only = entries.pop("only", None)
        return cls(**entries, only=None if only is None else frozenset(only))


def is_coded(message: Message) -> bool:
    return message.has_content() and HEADER in message.content


def asks_for_held_update(message: Message) -> bool:
    return SUM in message.content and HEADER not in message.content
