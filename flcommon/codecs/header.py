"""The names by which the two ends of the codec talk."""

from flwr.app import Message

#: The record that marks a coded message. From the server it holds `codec`, `key` (the array
#: record meant), `whole` (a model, or else changes to apply in order), the model's `checksum` and
#: `known` (whether the client's last upload counted, so that its rounding error is still owed).
HEADER = "hybridflow.codec"
#: The reason in the reply of a client whose model is not the one the server takes it to hold.
NEEDS_WHOLE_MODEL = "hybridflow: send the whole model"
CHANGE = "change"


def is_coded(message: Message) -> bool:
    return message.has_content() and HEADER in message.content
