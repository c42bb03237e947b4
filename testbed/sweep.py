"""A comparison's runs: each method, for each seed, at each combination of the swept values."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridflow_utils.config_files import blame, parse_yaml
from hybridflow_utils.errors import InputError
from testbed.config import Experiment, Source, anchored, load, parse_override, read
from testbed.entry import Entry, describe
from testbed.keypaths import ABSENT, get, split

MAX_RUNS = 10_000
MAX_NAME = 100
TARGET = ("training", "target_accuracy")


@dataclass(frozen=True)
class PlannedRun:
    """One run of a comparison."""

    config: Experiment
    entry: Entry

    @property
    def name(self) -> str:
        """Its folder's name: the method, each swept key and value, and the seed."""
        swept = (describe({key: value}) for key, value in self.entry.sweep.items())
        exact = "-".join([self.entry.method, *swept])
        safe = re.sub(r"[^\w.+=:-]", "_", exact)[:MAX_NAME]
        if safe != exact:
            safe += "-" + hashlib.sha256(exact.encode()).hexdigest()[:8]
        return f"{safe}-{self.config.seed}"

    def stopping_at(self, **rules: Any) -> "PlannedRun":
        """The same run with other values in the `training` section."""
        training = self.config.training.model_copy(update=rules)
        return PlannedRun(self.config.model_copy(update={"training": training}), self.entry)


#: The runs of one seed at one combination of swept values. One that sets their target is first.
Group = list[PlannedRun]


def override(key: str, value: Any) -> str:
    """`key=value`, as `load` reads it."""
    return f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"


def parse_sweep(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Read `KEY=A,B`. Commas inside brackets or quotes belong to a value."""
    sweep: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = (part.strip() for part in text.partition("="))
        if not key or not values:
            raise InputError(f"--sweep '{text}' is not of the form KEY=A,B")
        sweep.setdefault(key, []).extend(parse_yaml(f"[{values}]", f"--sweep {text}"))
    return sweep


def expand(
    source: str | Path,
    overrides: Sequence[str] = (),
    methods: Sequence[str] | None = None,
    seeds: Sequence[int | str] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
) -> list[Group]:
    """Load every run's config, so that a mistake in any shows before the first starts."""
    file = read(source, overrides)
    with blame("--methods"):
        names = [file.spelling(name) for name in methods or file.options.variants]
    if not names:
        raise InputError(f"--methods is needed, since {source} has no variants")
    axes = _axes(file, sweep or {}, names)
    count = len(names) * len(seeds or [0]) * math.prod(map(len, axes.values()))
    if count > MAX_RUNS:
        raise InputError(f"this comparison has {count:,} runs; the limit is {MAX_RUNS:,}")
    groups: dict[str, Group] = {}
    for values in itertools.product(*axes.values()):
        point = {key: shown for key, (shown, _) in zip(axes, values, strict=True)}
        changes = [*overrides, *(text for _, text in values)]
        for group in _groups(source, changes, names, seeds, point):
            groups[group[0].name] = group
    return list(groups.values())


def _axes(
    file: Source, sweep: Mapping[str, Sequence[Any]], names: Sequence[str]
) -> dict[str, list[tuple[Any, str]]]:
    """For each swept key, its values as the report shows them and as overrides."""
    axes = {}
    for key, values in sorted({**file.options.sweep, **sweep}.items()):
        if key in ("method", "seed"):
            raise InputError(f"sweep: {key} cannot be swept; use --{key}s")
        if isinstance(values, str) or not len(values):
            raise InputError(f"sweep: {key} needs a list of values")
        for name in names:
            if get(file.options.variants.get(name), split(key)) is not ABSENT:
                raise InputError(f"sweep: {key} cannot be swept, since variant '{name}' sets it")
        folders = [Path.cwd()] if key in sweep else file.folders
        plain = json.loads(json.dumps(list(values), default=_plain), parse_float=_number)
        axes[key] = [(value, override(key, anchored(key, value, folders))) for value in plain]
    return axes


def _groups(
    source: str | Path,
    overrides: Sequence[str],
    names: Sequence[str],
    seeds: Sequence[int | str] | None,
    point: dict[str, Any],
) -> list[Group]:
    file, first = read(source, overrides), load(source, [*overrides, f"method={names[0]}"])
    shares = {}
    if first.target_from and _leaves_target_open(file, overrides, first):
        with blame(f"{source}: target_from.method"):
            shares = {file.spelling(first.target_from.method): first.target_from.share}
    groups = [
        [
            PlannedRun(
                load(source, [*overrides, override("method", name), f"seed={seed}"]),
                Entry(method=name, sweep=point, target_share=shares.get(name)),
            )
            for name in dict.fromkeys([*shares, *names])
        ]
        for seed in seeds or [first.seed]
    ]
    if shares:
        return [[run.stopping_at(target_accuracy=None) for run in group] for group in groups]
    return groups


def _leaves_target_open(file: Source, overrides: Sequence[str], config: Experiment) -> bool:
    """Whether the user states no target. A bundled scenario's own is there for single runs."""
    keys = [key for key, _ in map(parse_override, overrides)]
    is_null = config.training.target_accuracy is None
    if TARGET in keys:
        return is_null and any(key[0] == "target_from" for key in keys)
    return is_null or not file.states_target


def _number(text: str) -> float:
    """10.0 is 10, so that both name the same folder."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value


def _plain(value: Any) -> Any:
    """A NumPy number as a number, and a path as text."""
    return value.item() if hasattr(value, "item") else str(value)
