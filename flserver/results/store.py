"""A run's files on disk. Whenever the server stops, they open and the run can go on."""

import csv
import io
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from flcommon.arrays import Arrays
from flserver.results import checkpoint, layout
from flserver.results.layout import CHECKPOINT, MODEL, NETWORK, REPORT, ROUNDS, SUMMARY, TASKS
from flserver.results.rows import FORMAT, RoundRow, TaskRow
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import write_atomic

log = logging.getLogger(__name__)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    # A spreadsheet would run a name that starts like a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def _csv(lines: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue()


_HEADERS = {
    ROUNDS: _csv([[field.name for field in fields(RoundRow)]]),
    TASKS: _csv([[field.name for field in fields(TaskRow)]]),
    NETWORK: "",
}


class RunFolder:
    """The tables grow by a round at a time. The checkpoint, written next, holds their sizes."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        self.saved = checkpoint.load(path) if resume else None
        if not layout.has_results(path):
            layout.refuse_foreign(path / ROUNDS, _HEADERS[ROUNDS], TASKS, NETWORK)
            if resume:
                log.warning(layout.NOTHING_TO_RESUME, path)
        elif not resume:
            raise InputError(f"{path} already holds results; resume it or choose another folder")
        elif self.saved is None:
            raise InputError(f"{path} holds results but no {CHECKPOINT} to go on from")
        if self.saved and self.saved["format"] > FORMAT:
            raise InputError(
                f"{path} was written by a later release (format {self.saved['format']})"
            )
        for name, size in self.saved["sizes"].items() if self.saved else ():
            if not (path / name).exists() or (path / name).stat().st_size < size:
                raise InputError(f"{path / name} is shorter than the checkpoint says it was")

    def begin(self) -> None:
        """Cut the tables back to the last finished round, or start them."""
        self.path.mkdir(parents=True, exist_ok=True)
        for name in (REPORT, SUMMARY):
            (self.path / name).unlink(missing_ok=True)
        for name, header in _HEADERS.items():
            if self.saved:
                os.truncate(self.path / name, self.saved["sizes"][name])
            else:
                write_atomic(self.path / name, header)

    def _append(self, name: str, text: str) -> None:
        with (self.path / name).open("ab", buffering=0) as file:
            size, rest = file.tell(), text.encode()
            try:
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def add_tasks(self, tasks: Sequence[TaskRow]) -> None:
        self._append(TASKS, _csv(vars(task).values() for task in tasks))

    def add_round(
        self,
        row: RoundRow,
        tasks: Sequence[TaskRow],
        network: Mapping[str, Any] | None,
        state: dict[str, Any],
    ) -> None:
        self.add_tasks(tasks)
        if network:
            self._append(NETWORK, json.dumps(network, separators=(",", ":")) + "\n")
        self._append(ROUNDS, _csv([vars(row).values()]))
        sizes = {name: (self.path / name).stat().st_size for name in _HEADERS}
        checkpoint.save(self.path, state | {"format": FORMAT, "sizes": sizes})

    def finish(self, model: Arrays, summary: Mapping[str, Any]) -> None:
        checkpoint.write_arrays(self.path / MODEL, model)
        write_atomic(self.path / SUMMARY, json.dumps(summary, indent=2) + "\n")
