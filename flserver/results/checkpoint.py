"""A tree of JSON values and arrays in one safetensors file. Reading it runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from flserver.results.layout import CHECKPOINT
from flserver.results.rows import FORMAT
from hybridflow_utils.errors import InputError
from hybridflow_utils.files import replacing

_TREE, _ARRAY = "tree", "$array"


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray | np.generic]) -> None:
    """Replace a safetensors file, with no copy of the arrays in memory. Raises OSError."""
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with replacing(path) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: {error}") from error


def save(folder: Path, tree: dict[str, Any]) -> None:
    tensors: dict[str, np.ndarray | np.generic] = {}
    names: dict[int, str] = {}

    def set_aside(array: np.ndarray | np.generic) -> dict[str, str]:
        name = names.setdefault(id(array), str(len(names)))  # Shared arrays are stored once.
        tensors[name] = array
        return {_ARRAY: name}

    # The tree is a tensor too, because the format limits the size of its metadata.
    text = json.dumps(tree, default=set_aside)
    tensors[_TREE] = np.frombuffer(text.encode(), np.uint8)
    write_arrays(folder / CHECKPOINT, tensors)


def load(folder: Path) -> dict[str, Any] | None:
    """The saved tree, or None if no round has been saved."""
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        tensors = safetensors.numpy.load_file(path)
        tree: dict[str, Any] = json.loads(
            tensors[_TREE].tobytes(),
            object_hook=lambda node: tensors[node[_ARRAY]] if _is_array(node) else node,
        )
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole checkpoint: {error}") from error
    if tree["format"] > FORMAT:
        raise InputError(f"{folder} was written by a later release (format {tree['format']})")
    return _from_format_1(tree) if tree["format"] == 1 else tree


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    layers = tree["strategy"]
    strategy = {"arrays": layers, "budget": tree.get("privacy")}
    for layer in layers:
        if "clipping_norm" in layer:
            strategy["adapted_norm"] = layer.pop("clipping_norm")
    end_s = tree["rounds"][-1]["end_s"]
    recorder = {key: tree[key] for key in ("result", "totals", "in_flight")}
    return tree | {"strategy": strategy, "end_s": end_s, "recorder": recorder}


def _is_array(node: dict[str, Any]) -> bool:
    return node.keys() == {_ARRAY} and isinstance(node[_ARRAY], str)


def elapsed_s(folder: Path) -> float:
    """The training time at which a resumed run goes on."""
    tree = load(folder)
    return float(tree["end_s"]) if tree else 0.0
