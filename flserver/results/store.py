"""A run's files on disk. Whenever the server stops, they open and the run can go on."""

import csv
import io
import json
import logging
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from ml_dtypes import bfloat16
from pydantic import TypeAdapter, ValidationError

from flcommon.arrays import Arrays
from flserver.results import checkpoint, layout
from flserver.results.layout import BEST, CHECKPOINT, METRICS, MODEL, NETWORK, ROUNDS, TASKS
from flserver.results.rows import FORMAT, SERVER, MetricRow, RoundRow, TaskRow
from flserver.results.summary import Summary
from hybridflow_utils.config_files import read_json
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic

log = logging.getLogger(__name__)
Row = TypeVar("Row", RoundRow, MetricRow)

#: A spreadsheet would run a name that starts like a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
#: Checkpoints that take longer than this are spaced out, to take this share of the time.
SLOW_CHECKPOINT_S, CHECKPOINT_SHARE = 5.0, 0.05
_MOST_BUDGET_BYTES = 2**28


def _cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value


def _value(cell: str) -> str | None:
    return (cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA) else cell) or None


def _csv(lines: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def _rounded(row: object) -> list[object]:
    return [round(value, 6) if isinstance(value, float) else value for value in vars(row).values()]


_HEADERS = {
    name: _csv([[field.name for field in fields(row)]])
    for name, row in ((ROUNDS, RoundRow), (TASKS, TaskRow), (METRICS, MetricRow))
} | {NETWORK: ""}


class RunStore:
    """The tables grow by a round at a time. The checkpoint, written next, holds their sizes.

    The caller holds `layout.locked` on the folder.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._next_checkpoint_s = path, 0.0
        #: The arrays that are saved as bfloat16, as the app has them.
        self.bfloat16: Collection[str] = ()
        goes_on = layout.admit(path, resume, _HEADERS[ROUNDS])
        #: The checkpoint to go on from. The run that restores it takes it away.
        self.saved = checkpoint.load(path) if goes_on else None
        if resume and not goes_on:
            log.warning(layout.NOTHING_TO_RESUME, path)
        if goes_on and self.saved is None:
            raise InputError(f"{path} holds results but no {CHECKPOINT} to go on from")
        #: The privacy accountant's state after the last release, which no checkpoint may follow.
        self.budget: Any = None
        if resume and (path / layout.BUDGET).exists():
            self.budget = read_json(path / layout.BUDGET, _MOST_BUDGET_BYTES)
        self._sizes: dict[str, int] = self.saved["sizes"] if self.saved else {}
        for name, size in self._sizes.items():
            if not (path / name).exists() or (path / name).stat().st_size < size:
                raise InputError(f"{path / name} is shorter than the checkpoint says it was")
        if self._sizes and METRICS not in self._sizes:  # format 1
            layout.refuse_foreign(path / METRICS, _HEADERS[METRICS], BEST)

    def _read(self, name: str, row: type[Row]) -> Iterator[Row]:
        """A table's rows up to the checkpoint."""
        with (self.path / name).open("rb") as file:
            text = file.read(self._sizes[name]).decode()
        adapter = TypeAdapter(row)
        try:
            for line in csv.DictReader(io.StringIO(text, newline="")):
                yield adapter.validate_python({key: _value(line[key] or "") for key in line})
        except (ValidationError, TypeError, csv.Error) as error:
            raise InputError(f"{self.path / name} has changed since the run wrote it") from error

    def past_rounds(self) -> list[RoundRow]:
        return list(self._read(ROUNDS, RoundRow)) if self._sizes else []

    def past_metrics(self) -> list[MetricRow]:
        if METRICS in self._sizes:
            return list(self._read(METRICS, MetricRow))
        return [  # Format 1 kept only these two.
            MetricRow(row.round, SERVER, name, value)
            for row in self.past_rounds()
            for name, value in (("accuracy", row.accuracy), ("loss", row.loss))
            if value is not None
        ]

    def begin(self) -> None:
        """Cut the tables back to the last finished round, or start them."""
        self.path.mkdir(parents=True, exist_ok=True)
        for name in (layout.REPORT, layout.SUMMARY):
            (self.path / name).unlink(missing_ok=True)
        for name, header in _HEADERS.items():
            if name in self._sizes:
                os.truncate(self.path / name, self._sizes[name])
            else:
                past = self.past_metrics() if name == METRICS else []
                write_atomic(self.path / name, header + _csv(vars(row).values() for row in past))

    def _append(self, name: str, text: str) -> None:
        with (self.path / name).open("ab", buffering=0) as file:
            size, rest = file.tell(), text.encode(errors="replace")
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def add_tasks(self, tasks: Sequence[TaskRow]) -> None:
        self._append(TASKS, _csv(map(_rounded, tasks)))

    def add_metrics(self, metrics: Sequence[MetricRow]) -> None:
        self._append(METRICS, _csv(vars(row).values() for row in metrics))

    def add_round(
        self, row: RoundRow, network: Mapping[str, Any] | None, state: dict[str, Any], is_last: bool
    ) -> None:
        """End a round whose tasks and metrics have been added."""
        if network:
            self._append(NETWORK, json.dumps(network, separators=(",", ":")) + "\n")
        self._append(ROUNDS, _csv([_rounded(row)]))
        if (began_s := time.monotonic()) < self._next_checkpoint_s and not is_last:
            return
        sizes = {name: (self.path / name).stat().st_size for name in _HEADERS}
        checkpoint.save(self.path, state | {"format": FORMAT, "sizes": sizes})
        if (took_s := time.monotonic() - began_s) > SLOW_CHECKPOINT_S:
            self._next_checkpoint_s = began_s + took_s / CHECKPOINT_SHARE

    def keep_budget(self, state: Mapping[str, Any]) -> None:
        write_atomic(self.path / layout.BUDGET, json.dumps(state) + "\n")

    def _write_model(self, file: str, model: Arrays) -> None:
        narrow = {name: model[name].astype(bfloat16) for name in self.bfloat16 if name in model}
        checkpoint.write_arrays(self.path / file, model | narrow)

    def keep_best(self, model: Arrays) -> None:
        self._write_model(BEST, model)

    def finish(self, model: Arrays, summary: Summary) -> None:
        self._write_model(MODEL, model)
        text = summary.model_dump_json(indent=2, exclude_unset=True)
        write_atomic(self.path / layout.SUMMARY, text + "\n")
