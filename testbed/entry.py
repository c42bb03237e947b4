"""comparison.json: what a run is in its comparison, which its config does not say."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from hybridflow_utils.config_files import MAX_FILE_BYTES, read_json, validate
from hybridflow_utils.files import write_atomic

NAME = "comparison.json"


class Entry(BaseModel):
    """`target_share` is set for a run whose best accuracy gives the others their target."""

    #: The name that `--methods` gave: a variant's or a method's.
    method: str
    sweep: dict[str, Any] = {}
    target_share: float | None = Field(None, gt=0, le=1)

    def write(self, folder: Path) -> None:
        write_atomic(folder / NAME, self.model_dump_json(indent=2) + "\n")


def read(folder: Path) -> Entry | None:
    """The entry of the run in `folder`, if `compare` wrote one."""
    path = folder / NAME
    return validate(Entry, read_json(path, MAX_FILE_BYTES), str(path)) if path.exists() else None


def text(value: Any) -> str:
    """A setting's value as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def describe(settings: Mapping[str, Any]) -> str:
    """`key=value` for each setting."""
    return ", ".join(f"{key}={text(value)}" for key, value in settings.items())
