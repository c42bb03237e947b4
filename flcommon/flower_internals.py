"""Everything that a grid of our own needs from Flower's internals, kept in one file."""

import inspect
import math
import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from click import ClickException
from flwr.app import ArrayRecord, Error, Message, RecordDict, UserConfig
from flwr.app.message.message import make_message
from flwr.client.mod.utils import make_ffn
from flwr.clientapp import ClientApp
from flwr.common import config as flower_config
from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PullObjectRequest
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.recorddict_pb2 import ArrayRecord as ProtoArrayRecord
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError, EncodeError

#: An idle SuperNode sleeps this long between polls, and polls at once after an upload.
SUPERNODE_POLL_S = 3.0
#: A client's longer reason for a failure is cut, since it ends up in the server's log.
MAX_REASON = 2000


class WireError(ValueError):
    """A peer sent bytes that do not follow the protocol."""


def claim_identity() -> None:
    """Let this process make `Message`s. An identity that Flower's runtime gave it stays."""
    with suppress(RuntimeError):
        _ = TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id
        return
    TaskIdentity.run_id = TaskIdentity.task_id = 0
    TaskIdentity.node_id = SUPERLINK_NODE_ID


def stamp(message: Message, message_id: str | None = None) -> str:
    """Give a message its id, by default one that no peer can guess, and return it."""
    vars(message.metadata)["_message_id"] = message_id or uuid.uuid4().hex
    return message.metadata.message_id


def with_content(message: Message, content: RecordDict) -> Message:
    """The same message with other content. The original is left as it is."""
    return make_message(copy(message.metadata), content)


def reply_to(task: Message, content: RecordDict) -> Message:
    """A reply that takes only its content from the client, which thus cannot pose as another."""
    reply = Message(content, reply_to=task)
    stamp(reply)
    return reply


def lost_reply(task: Message, reason: str) -> Message:
    """The reply that stands in for that of a client which is gone."""
    return Message(Error(ErrorCode.NODE_UNAVAILABLE, reason), reply_to=task)


def failed_reply(task: Message, reason: str) -> Message:
    """The reply of a client whose app failed."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason[:MAX_REASON]), reply_to=task)


def declined_reply(task: Message, reason: str) -> Message:
    """The reply of a mod that keeps a task from the app."""
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=task)


def is_legacy_failure(reason: str) -> bool:
    """Whether a task failed because a legacy client looked in it for a legacy strategy's record."""
    return "'fitins." in reason


def to_bytes(message: Message) -> bytes:
    """A message in Flower's Protocol Buffers form, or raise `WireError`."""
    try:
        return bytes(serde.message_to_proto(message).SerializeToString())
    except (DecodeError, EncodeError) as error:
        raise WireError(f"over 2 GiB beside the arrays: {error}") from error


def from_bytes(data: bytes) -> Message:
    """Parse what `to_bytes` made, or raise `WireError`."""
    try:
        return serde.message_from_proto(ProtoMessage.FromString(data))
    # Flower reads a record value with no field set as None, hence the AttributeError.
    except (DecodeError, ValueError, TypeError, AttributeError) as error:
        raise WireError(f"not a Flower message: {error}") from error


def record_to_bytes(record: ArrayRecord) -> bytes:
    """An array record in Flower's Protocol Buffers form."""
    return bytes(serde.array_record_to_proto(record).SerializeToString())


def record_from_bytes(data: bytes) -> ArrayRecord:
    """Parse what `record_to_bytes` made, or raise `WireError`."""
    try:
        return serde.array_record_from_proto(ProtoArrayRecord.FromString(data))
    except DecodeError as error:
        raise WireError(f"not an array record: {error}") from error


def parse_config(text: str) -> UserConfig:
    """Read `key=value` pairs as Flower's commands do, or raise `ValueError`."""
    try:
        return flower_config.parse_config_args([text])
    except ClickException as error:
        raise ValueError(error.message) from error
    except OSError as error:  # The text may name a TOML file.
        raise ValueError(error) from error


def read_app(folder: Path) -> tuple[str, UserConfig]:
    """The import path of a Flower app's `ClientApp`, and its run config."""
    components = flower_config.get_project_config(folder)["tool"]["flwr"]["app"]["components"]
    return components["clientapp"], flower_config.get_fused_config_from_dir(folder, {})


def is_legacy(app: ClientApp) -> bool:
    """Whether an app was made from a `client_fn`, and so speaks the old strategies' messages."""
    return app._call is not None


def running_mods() -> list[object]:
    """The mods of a `ClientApp` that the caller runs inside."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    wrappers = (f for f in frames if f.f_code.co_qualname.startswith(f"{make_ffn.__name__}."))
    return [frame.f_locals["_mod"] for frame in wrappers]


def lacks_handler(reason: str) -> bool:
    """Whether an error reply says that the app has no function for the message's type."""
    return "function registered with name" in reason


def download_s(idle_s: float, pushed_s: float, downloaded_s: float) -> float:
    """A download's time from a SuperNode's first poll after the push, given when it last polled."""
    polls = math.ceil((pushed_s - idle_s) / SUPERNODE_POLL_S)
    return downloaded_s - (idle_s + max(polls, 0) * SUPERNODE_POLL_S)


class Runtime:
    """The steps inside `pull_messages` of a ServerApp's grid, apart, so that they can be timed."""

    def __init__(self, grid: Any, poll_s: float) -> None:
        self._client = grid._runtime_client
        self._caller = {"node": grid.node, "run_id": grid.run.run_id}
        self._poll_s = poll_s
        self._closed = False

    @classmethod
    def of(cls, grid: object, poll_s: float) -> "Runtime | None":
        """None for a grid that does not talk to a SuperLink, such as that of a simulation."""
        return cls(grid, poll_s) if hasattr(grid, "_runtime_client") else None

    def close(self) -> None:
        """Make every wait for an upload fail."""
        self._closed = True

    def downloaded(self, message_id: str) -> bool:
        """Whether a task's node has all of it, which is when the SuperLink deletes its copy."""
        request = PullObjectRequest(object_id=message_id, **self._caller)
        return not self._client.PullObject(request).object_found

    def uploads(self, message_ids: Iterable[str]) -> dict[str, Callable[[], Message]]:
        """For each task whose reply has begun to arrive, a function that waits for the rest."""
        found = self._client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
        return {
            head.metadata.reply_to_message_id: partial(self._fetch, tree)
            for head, tree in zip(found.messages_list, found.message_object_trees, strict=True)
        }

    def _fetch(self, tree: ObjectTree) -> Message:
        pull = make_pull_object_fn_protobuf(self._client.PullObject, **self._caller)

        def pull_while_open(object_id: str) -> bytes:
            if self._closed:
                raise ConnectionError("the run is over")
            return pull(object_id)

        def confirm(object_id: str) -> None:
            request = ConfirmMessageReceivedRequest(message_object_id=object_id, **self._caller)
            self._client.ConfirmMessageReceived(request)

        # Flower's own back-off grows to 10 s, which would be added to the upload's time.
        return inflatable_utils.pull_and_inflate_object_from_tree(
            tree,
            pull_while_open,
            confirm,
            return_type=Message,
            max_tries_per_object=None,
            initial_backoff=self._poll_s,
            backoff_cap=self._poll_s,
        )
