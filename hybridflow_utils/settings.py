"""What all config sections share: a strict base model and look-up by name."""

import difflib
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from hybridflow_utils.errors import InputError


class Settings(BaseModel):
    """A config section: immutable, finite, and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Point from a mistyped word to the nearest choice, or list them all."""
    known = sorted(choices)
    if not known:
        return "there are none to choose from"
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(known)}"


def canonical(name: str, choices: Iterable[str], what: str) -> str:
    """Return the choice that `name` spells in any letter case, or the import path it is."""
    if ":" in name:
        return name
    known = {choice.lower(): choice for choice in choices}
    key = name.strip().lower()
    if key not in known:
        raise InputError(f"unknown {what} '{name}'; {suggest(key, known)}")
    return known[key]


def resolve(name: str, table: Mapping[str, str], what: str) -> Any:
    """Import what `name` stands for: a key of `table`, or a `package.module:Name` path."""
    name = canonical(name, table, what)
    try:
        return pkgutil.resolve_name(table.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {what} '{name}': {error}") from error
