"""Nested dictionaries, addressed by paths of keys such as ("training", "rounds")."""

import re
from collections.abc import Iterator
from typing import Any

Key = tuple[str, ...]
Tree = dict[str, Any]

ABSENT: Any = object()


def split(dotted: str) -> Key:
    """Split at dots, but for those in a method's import path under `per_method`."""
    if match := re.fullmatch(r"per_method\.([^:]+:[^.]+)(?:\.(.+))?", dotted):
        return ("per_method", match[1], *(match[2].split(".") if match[2] else ()))
    return tuple(dotted.split("."))


def get(tree: Any, key: Key) -> Any:
    """The value at `key`, or ABSENT."""
    for step in key:
        tree = tree.get(step, ABSENT) if isinstance(tree, dict) else ABSENT
    return tree


def put(tree: Tree, key: Key, value: Any) -> None:
    """Set the value at `key`, making the sections on the way. ABSENT removes it."""
    if value is ABSENT:
        if isinstance(section := get(tree, key[:-1]), dict):
            section.pop(key[-1], None)
        return
    for step in key[:-1]:
        if not isinstance(tree.get(step), dict):
            tree[step] = {}
        tree = tree[step]
    tree[key[-1]] = value


def merged(base: Any, changes: Any) -> Any:
    """`base` with `changes` laid over it, section by section. An empty section changes nothing."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: merged(base.get(name), value) for name, value in changes.items()}


def leaves(tree: Tree, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a section, with its path. Dotted keys count as paths."""
    for name, value in tree.items():
        key = (*prefix, *str(name).split("."))
        if isinstance(value, dict) and value:
            yield from leaves(value, key)
        else:
            yield key, value


def differences(old: Any, new: Any, prefix: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Each path at which two trees differ, with the old and the new value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name, ABSENT), new.get(name, ABSENT), (*prefix, name))
    elif old != new:
        yield prefix, old, new
