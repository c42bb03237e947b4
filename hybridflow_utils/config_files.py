"""Reading a user's YAML or JSON file into a model, with one clear message for each mistake."""

import json
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hybridflow_utils.errors import InputError
from hybridflow_utils.files import user_path
from hybridflow_utils.settings import suggest
from hybridflow_utils.yaml_io import parse_yaml

MAX_FILE_BYTES = 2**20
MAX_PROBLEMS_SHOWN = 5

Model = TypeVar("Model", bound=BaseModel)


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """Read a user's file, unless it is larger than `limit_bytes`."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > limit_bytes:
        raise InputError(f"{path}: is larger than the limit of {limit_bytes / 2**20:g} MiB")
    return content


def read_json(path: Path, limit_bytes: int) -> Any:
    """Read a JSON file into plain values."""
    text = read_bytes(path, limit_bytes)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON: {error}") from error


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML file of keys and values. An empty file has none."""
    content = parse_yaml(read_bytes(path, MAX_FILE_BYTES), str(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path}: must be lines of `key: value`")
    return content or {}


def locate(name: str | Path, folders: Sequence[Path]) -> Path:
    """The absolute path of a file in the first of `folders` that has it, or else in the first."""
    places = [folder / user_path(name) for folder in folders]
    return next((place for place in places if place.exists()), places[0]).resolve()


def validate(model: type[Model], content: Any, where: str) -> Model:
    """Build `model` from `content`, or name the place, the keys and the causes."""
    try:
        checked = model.model_validate(content)
    except ValidationError as error:
        problems = [_explain(model, detail) for detail in error.errors()[:MAX_PROBLEMS_SHOWN]]
        raise InputError(f"{where}: " + "\n  also ".join(problems)) from error
    for key in _truths_taken_for_numbers(content, checked):
        raise InputError(f"{where}: {key}: should be a number, not true or false")
    return checked


def _truths_taken_for_numbers(given: Any, checked: Any, key: str = "") -> Iterator[str]:
    """Pydantic reads `true` as 1, which nobody means by it."""
    if isinstance(given, dict) and isinstance(checked, BaseModel):
        for name in given.keys() & type(checked).model_fields:
            yield from _truths_taken_for_numbers(
                given[name], getattr(checked, name), f"{key}.{name}"
            )
    elif isinstance(given, list) and isinstance(checked, list | tuple):
        for index, pair in enumerate(zip(given, checked, strict=True)):
            yield from _truths_taken_for_numbers(*pair, f"{key}.{index}")
    elif isinstance(given, bool) and not isinstance(checked, bool):
        yield key[1:]


@contextmanager
def blame(where: str) -> Iterator[None]:
    """Put the name of a file or a key before any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The models that a field's type is made of."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def _explain(model: type[BaseModel], detail: ErrorDetails) -> str:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        return f"unknown key '{key}'; {_nearest_key(model, detail['loc'])}"
    if detail["type"] == "value_error":
        cause = str(detail["ctx"]["error"])
    elif detail["type"] == "missing":
        cause = "is required"
    elif detail["input"] is None:
        cause = "needs a value"
    elif detail["type"] in ("model_type", "dict_type"):
        cause = f"should be a section of keys and values, not {detail['input']!r:.60}"
    else:
        cause = f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r:.60}"
    return f"{key}: {cause}" if key else cause


def _nearest_key(root: type[BaseModel], place: tuple[int | str, ...]) -> str:
    word = str(place[-1]).lower()
    homes = [key for key in _keys(root) if key == word or key.endswith(f".{word}")]
    section = root
    for step in place[:-1]:
        if isinstance(step, str) and step in section.model_fields:
            section = next(sections_in(section.model_fields[step].annotation), section)
    nearest = suggest(word, section.model_fields)
    if homes and not nearest.endswith("?"):
        return f"it belongs under '{homes[0].rpartition('.')[0]}'"
    return nearest


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    yield from (prefix + name for name in model.model_fields)
    for name, field in model.model_fields.items():
        for section in sections_in(field.annotation):
            yield from _keys(section, f"{prefix}{name}.")
