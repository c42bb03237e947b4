"""The server's end of the codec: what each client is sent, and what its reply means."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import changes, codec_named
from flcommon.codecs.header import CHANGE, HEADER
from flcommon.records import from_record, to_record


class Channel:
    """Sends whole models and takes whole models back."""

    def __init__(self) -> None:
        self.model: Arrays = {}
        self._whole: ArrayRecord | None = None

    def publish(self, model: Arrays) -> None:
        """Make `model` the one that tasks start from."""
        if model is not self.model:
            self.model, self._whole = model, None

    def record(self) -> ArrayRecord:
        """The published model, exactly. One record serves every client."""
        if self._whole is None:
            self._whole = to_record(self.model)
        return self._whole

    def download_bytes(self, client: str) -> int:
        return arrays.size_bytes(self.model)

    def upload_bytes(self) -> int:
        return arrays.size_bytes(self.model)

    def load(self, client: str, content: RecordDict, key: str) -> None:
        """Put what `client` needs of the published model into `content` under `key`."""
        content[key] = self.record()

    def read(self, client: str, content: RecordDict, base: Arrays) -> Arrays:
        """The change in a reply to a task that began from `base`. Raises ValueError."""
        trained = from_record(next(iter(content.array_records.values())))
        with np.errstate(all="ignore"):
            return arrays.change_from(base, arrays.conform(trained, base))

    def forget(self, client: str) -> None:
        """Stop assuming that `client` holds any model."""

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class CodedChannel(Channel):
    """Sends coded changes both ways.

    Clients hold `shared`, the sum of all changes sent. Each new change is taken against it, so
    what one change rounds away is part of the next. A client that is a few versions behind gets
    the changes it missed, as long as those are smaller than the model.
    """

    def __init__(self, codec: str, charge: Callable[[int], None]) -> None:
        super().__init__()
        self._name, self._codec, self._charge = codec, codec_named(codec), charge
        self._shared: Arrays = {}
        self._checksum = 0
        self._version = 0
        self._steps: list[np.ndarray] = []  # the latest changes, oldest first
        self._holds: dict[str, int] = {}
        self._offered: dict[str, int] = {}
        self._records: dict[int | None, ArrayRecord] = {}  # by versions behind

    def publish(self, model: Arrays) -> None:
        if model is self.model:
            return
        super().publish(model)
        if self._shared:
            step = changes.pack(self._codec, arrays.change_from(self._shared, model))
            change = changes.unpack(self._codec, step, model)
            self._shared = arrays.apply_change(self._shared, change)
            worth_keeping = max(1, arrays.size_bytes(model) // step.nbytes)
            self._steps = [*self._steps, step][-worth_keeping:]
            self._charge(2 * arrays.size_bytes(model))
        else:
            self._shared = model
        self._version += 1
        self._checksum = changes.checksum(self._shared)
        self._records = {}

    def _behind(self, held: int | None) -> int | None:
        """How many changes the version `held` lacks; None if it takes the whole model."""
        if held is not None and self._version - held <= len(self._steps):
            return self._version - held
        return None

    def download_bytes(self, client: str) -> int:
        """Of the client's next task, which follows the one that it may be working on."""
        behind = self._behind(self._offered.get(client, self._holds.get(client)))
        return super().download_bytes(client) if behind is None else behind * self.upload_bytes()

    def upload_bytes(self) -> int:
        return changes.packed_size(self._codec, self.model)

    def load(self, client: str, content: RecordDict, key: str) -> None:
        behind = self._behind(self._holds.get(client))
        if behind not in self._records:
            missed = self._steps[len(self._steps) - (behind or 0) :]
            steps = {str(index): step for index, step in enumerate(missed)}
            self._records[behind] = to_record(self._shared if behind is None else steps)
        content[key] = self._records[behind]
        content[HEADER] = ConfigRecord(
            {
                "codec": self._name,
                "key": key,
                "whole": behind is None,
                "checksum": self._checksum,
                "known": client in self._holds,
            }
        )
        self._offered[client] = self._version

    def read(self, client: str, content: RecordDict, base: Arrays) -> Arrays:
        if HEADER not in content:  # The client does not wear the mod.
            return super().read(client, content, base)
        coded = from_record(next(iter(content.array_records.values())))
        if CHANGE not in coded or client not in self._offered:
            raise ValueError("a coded reply holds no change, or answers a task that was not coded")
        self._charge(arrays.size_bytes(base))
        self._holds[client] = self._offered.pop(client)
        return changes.unpack(self._codec, coded[CHANGE], base)

    def forget(self, client: str) -> None:
        self._holds.pop(client, None)
        self._offered.pop(client, None)

    def state(self) -> dict[str, Any]:
        return {
            "shared": self._shared,
            "version": self._version,
            "steps": self._steps[-1:],
            "holds": dict(self._holds),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state:
            self._shared, self._version = state["shared"], state["version"]
            self._steps, self._holds = state["steps"], state["holds"]
