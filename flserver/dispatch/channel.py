"""The server's end of the codec: what each client is sent, and what its reply means."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import CODECS, NONE, Compression, changes, outline, sums
from flcommon.codecs.header import CHANGE, HEADER, SUM, Header
from flcommon.codecs.outline import Part
from flcommon.npy import as_view
from flcommon.records import from_record, to_bfloat16, to_record


class Channel:
    """Sends whole models, or coded steps from the model that a client holds.

    Clients hold `shared`, the sum of all steps sent. Each new step is taken against it, so what
    one step rounds away is part of the next. A client that is a few versions behind gets the steps
    that it missed, as long as those are smaller than the model.
    """

    def __init__(
        self,
        charge: Callable[[int], None],
        bfloat16: Sequence[str] = (),
        wire_bytes: Callable[[int], int] = int,
    ) -> None:
        #: The grid's. `upload_bytes` and `download_bytes` apply it.
        self.wire_bytes = wire_bytes
        self.model: Arrays = {}
        self.download = self.upload = Compression()
        #: Whether uploads are summed. Tasks then have a header even without a codec.
        self.sums = False
        #: The clients whose last upload was merged. Any other is told to drop its residual.
        self.merged: set[str] = set()
        self._charge, self._bfloat16 = charge, list(bfloat16)
        self._whole: ArrayRecord | None = None
        self._plain: ArrayRecord | None = None  # `_whole` in the app's types
        self._shared: Arrays = {}
        self._is_current = False  # whether `shared` has taken the step to `model`
        self._checksum: int | None = None
        self._version = 0
        self._steps: list[np.ndarray] = []  # the latest, oldest first
        self._holds: dict[str, int] = {}
        self._offered: dict[str, int] = {}
        self._records: dict[int | None, ArrayRecord] = {}  # by versions behind
        self._sizes: dict[str, int] = {}  # of the last step and upload, by direction and codec

    def use(self, download: Compression, upload: Compression) -> None:
        self.download, self.upload = download, upload

    @property
    def _coded(self) -> bool:
        return self.sums or self.download.codec != NONE or self.upload.codec != NONE

    def publish(self, model: Arrays) -> None:
        """Make `model` the one that tasks start from."""
        if self.model and _form(model) != _form(self.model):
            self._sizes = {}
        if model.keys() != self.model.keys() or any(self.model[n] is not model[n] for n in model):
            self.model, self._whole, self._plain, self._is_current = model, None, None, False

    def record(self) -> ArrayRecord:
        """The published model, exactly. One record serves every client."""
        if self._whole is None:
            self._whole = to_record(self.model)
        return self._whole

    def _size(self, direction: str, compression: Compression) -> int:
        key = _size_key(direction, compression)
        if key not in self._sizes:
            self._sizes[key] = changes.expected_size(compression, self.model)
        return self._sizes[key]

    def upload_bytes(self, upload: Compression | None = None) -> int:
        """What an update should take, with this compression or the present one."""
        return self.wire_bytes(self._size("up", upload or self.upload))

    def summand_bytes(self, sites: int) -> int:
        """What a summand should take; 0 for a user's codec, or where bfloat16 is smaller."""
        has_one = self.upload.codec in CODECS or (self.upload.codec == NONE and not self._bfloat16)
        return sums.expected_bytes(self.upload, sites, self.model) if has_one else 0

    def given(self) -> Arrays:
        """The model that coded tasks start from, as an app gets it."""
        return from_record(to_bfloat16(to_record(self._shared), self._bfloat16))

    def download_bytes(self, client: str) -> int:
        """Of the client's next task, which follows the one that it may be working on."""
        missed = self._missed(self._offered.get(client, self._holds.get(client)))
        if missed is None or not self._coded:
            return self.wire_bytes(arrays.size_bytes(self.model))
        coming = 0 if self._is_current else self._size("down", self.download)
        return self.wire_bytes(coming + sum(step.nbytes for step in missed))

    def _missed(self, held: int | None) -> list[np.ndarray] | None:
        """The steps that the version `held` lacks; None if it takes the whole model."""
        if held is None or self._version - held > len(self._steps):
            return None
        return self._steps[len(self._steps) - (self._version - held) :]

    def _step(self, model: Arrays) -> np.ndarray | None:
        """From `shared` to `model`; None if only the whole model will do."""
        if self.download.codec == NONE or _form(self._shared) != _form(model):
            return None
        self._charge(2 * arrays.size_bytes(model))
        return as_view(changes.pack(self.download, self._shared, model))  # Its record is no copy.

    def _bring_up_to_date(self) -> None:
        if self._is_current:
            return
        self._records, self._checksum, self._is_current = {}, None, True
        self._version += 1
        if (step := self._step(self.model)) is None:
            self._shared, self._steps = self.model, []
            return
        self._shared = dict(self._shared)
        changes.unpack_into(self._shared, self.download, step)
        self._sizes[_size_key("down", self.download)] = step.nbytes
        oldest = min([*self._holds.values(), *self._offered.values()], default=self._version)
        self._steps = [*self._steps, step][-max(1, self._version - oldest) :]
        while self._steps and sum(map(len, self._steps)) > arrays.size_bytes(self.model):
            del self._steps[0]

    def _header(self, client: str, key: str, whole: bool, checksum: int, trains: bool) -> Header:
        codecs = self.download.codec, self.upload.codec, self.upload.careful
        merged, only = client in self.merged, self.upload.only
        return Header(key, whole, checksum, *codecs, merged, trains, self._bfloat16, only)

    def load(self, client: str, content: RecordDict, key: str) -> None:
        """Put what `client` needs of the published model into `content` under `key`."""
        if not self._coded:
            self._shared, self._steps, self._holds, self._is_current = {}, [], {}, False
            self._offered.pop(client, None)
            content[key] = self._plain = self._plain or to_bfloat16(self.record(), self._bfloat16)
            return
        self._bring_up_to_date()
        missed = self._missed(self._holds.get(client))
        behind = None if missed is None else len(missed)
        if behind not in self._records:
            self._records[behind] = to_record(self._shared) if missed is None else _listed(missed)
        if self._checksum is None:
            self._checksum = changes.checksum(self._shared)
        content[key] = self._records[behind]
        content[HEADER] = self._header(client, key, missed is None, self._checksum, True).record()
        self._offered[client] = self._version
        self.merged.discard(client)

    def load_to_evaluate(
        self,
        record: ArrayRecord,
        model: Arrays,
        tasks: Sequence[tuple[str, RecordDict, str]],
        exact: bool,
    ) -> None:
        """Put `model`, or its `record`, into each content. What the clients hold stays as it is."""
        whole = to_bfloat16(record, self._bfloat16)
        step = None if exact or not tasks else self._step(model)
        checksum = 0
        if step is not None:
            checksum = changes.checksum(changes.unpack(self.download, step, self._shared))
        records: dict[int, ArrayRecord] = {}
        for client, content, key in tasks:
            missed = self._missed(self._offered.get(client, self._holds.get(client)))
            if step is None or missed is None:
                content[key] = whole
                continue
            if len(missed) not in records:
                records[len(missed)] = _listed([*missed, step])
            content[key] = records[len(missed)]
            content[HEADER] = self._header(client, key, False, checksum, False).record()

    def read(
        self, client: str, content: RecordDict, key: str, base: Arrays, names: Sequence[str]
    ) -> tuple[Arrays, dict[str, Part]]:
        """The arrays under `key` in a reply to a task with these `names` of `base`, and the
        outline of those that the client holds back for a sum.

        Raises ValueError if they do not fit.
        """
        sent = from_record(content.array_records[key])
        if HEADER in content:
            if client not in self._offered:
                raise ValueError("a coded reply answers a task that was not coded")
            self._holds[client] = self._offered.pop(client)
            if min(self._holds.values()) == self._version and not self._offered:
                self._steps, self._records = [], {}  # Nobody lacks them.
        if not content.config_records.get(HEADER):
            with np.errstate(all="ignore"):
                return arrays.conform(sent, base), {}
        if CHANGE not in sent:
            raise ValueError("a coded reply holds no change")
        data, base, held = sent[CHANGE], {name: base[name] for name in names}, {}
        if SUM in content:
            parts, data = outline.from_wire(content[SUM], np.atleast_1d(data), base)
            held = {part.name: part for part in parts}
        elif self.upload.codec != NONE:
            self._sizes[_size_key("up", self.upload)] = data.nbytes
        return self.decode(data, {n: array for n, array in base.items() if n not in held}), held

    def decode(self, data: np.ndarray, base: Arrays) -> Arrays:
        self._charge(arrays.size_bytes(base))
        return changes.unpack(self.upload, data, base)

    def forget(self, client: str) -> None:
        """Stop assuming that `client` holds any model."""
        self._holds.pop(client, None)
        self._offered.pop(client, None)

    def state(self) -> dict[str, Any]:
        return {
            "shared": self._shared,
            "version": self._version,
            "holds": {c: held for c, held in self._holds.items() if held == self._version},
            "sizes": dict(self._sizes),
            "merged": sorted(self.merged),
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state:
            self._shared, self._version = state["shared"], state["version"]
            self._holds, self._sizes = state["holds"], state.get("sizes", {})
            self.merged = set(state.get("merged", self._holds))


def _form(model: Arrays) -> list[tuple[str, tuple[int, ...], np.dtype]]:
    return [(name, array.shape, array.dtype) for name, array in model.items()]


def _size_key(direction: str, compression: Compression) -> str:
    return f"{direction} {compression.codec} {len(compression.only or ())}"


def _listed(steps: Sequence[np.ndarray]) -> ArrayRecord:
    return to_record({str(index): step for index, step in enumerate(steps)})
