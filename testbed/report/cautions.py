"""What a reader must know before trusting the figures: the setting, and what is amiss in it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath

from testbed.report.findings import by_point, swept_keys
from testbed.report.results import Results, Run, same_target
from testbed.report.standings import differing_keys, grouped, rank

#: What must be equal in runs that are set side by side.
COMMON_GROUND = ("network", "data", "model")
#: Likewise, but for what `per_method` sets for either run.
USUAL_GROUND = ("client", "training.target_window")
#: The summary's figures that are to be zero, and what it means if one is not.
FAULTS = {
    "cpu_bound": "The CPU, not the links, set the times of",
    "tasks_overran": "Training overran its stated time in",
    "updates_refused": "Updates were refused in",
    "steps_undone": "The server undid a step, and trained a round again, in",
    "tasks_failed": "Tasks failed in",
    "controller_faults": "Requests to the controller failed in",
    "rounds_unrouted": "Some rounds ran without the controller's routes in",
}
NAMES_SHOWN = 4


def cautions(results: Results) -> list[str]:
    """A line for each kind of doubt, with the runs that it concerns."""
    affected = {"Not finished": results.unfinished} | {
        what: [run.name for run in results.runs if getattr(run.summary, key)]
        for key, what in FAULTS.items()
    }
    lines = [f"{what}: {_some(names)}." for what, names in affected.items() if names]
    points = by_point(results.runs)
    for kind in zip(*map(_unequal_ground, points), strict=True):
        lines += [line for line in kind if line][:1]
    return lines + (_unswept_changes(results.runs) if len(points) > 1 else [])


def setting(results: Results) -> list[str]:
    """A few words each on the network, the data and the seeds, as far as all runs share them."""
    first, *others = map(_facts, results.runs)
    seeds = sorted({run.seed for run in results.runs})
    shared = [fact for fact in first if all(fact in facts for facts in others)]
    return [*shared, f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"]


def _facts(run: Run) -> list[str]:
    topology = str(run.setting("network.topology") or "")
    capacities = (run.summary.link_capacities or "").partition(", from")[0]
    if not capacities and isinstance(mbps := run.setting("network.capacity_mbps"), int | float):
        capacities = f"{mbps:g} Mbit/s"
    background = str(run.setting("network.background.protocol") or "")
    data = PurePath(str(run.setting("data.path") or "")).name or run.setting("data.name")
    facts = [
        PurePath(topology).name if PurePath(topology).is_absolute() else topology,
        run.summary.clients and f"{run.summary.clients} clients",
        capacities and f"{capacities} links",
        background and f"{'no' if background == 'none' else background.upper()} background",
        run.setting("client.app") or data,
        not run.setting("client.app") and run.setting("model.name"),
        run.target and run.window > 1 and f"target on a {run.window}-round mean",
    ]
    return [str(fact) for fact in facts if fact]


def _unequal_ground(runs: Sequence[Run]) -> list[str | None]:
    """For each way in which runs that are compared may differ, a line or None."""
    lines = [
        _odd_ones(f"The {section} settings differ", runs, partial(_differ, section))
        for section in (*COMMON_GROUND, *USUAL_GROUND)
    ]
    aims = {run.seed: run.target for run in runs}
    odd = [run.name for run in runs if not same_target(run.target, aims[run.seed])]
    seeds = {tuple(run.seed for run in one.runs) for one in rank(runs)}
    return [
        *lines,
        None if lines[0] else _odd_ones("The topology differs", runs, _topologies_differ),
        f"The target differs from that of the seed's other runs in: {_some(odd)}." if odd else None,
        "The methods were not all run on the same seeds." if len(seeds) > 1 else None,
    ]


def _unswept_changes(runs: Sequence[Run]) -> list[str]:
    """Runs that several commands added to one sweep may differ in more than the swept keys."""
    swept = swept_keys(runs)
    for alike in grouped(runs, lambda run: (run.method, str(run.entry.sweep.get("extends")))):
        derived = {key for run in alike for key in run.setting("derived") or ()}
        others = [
            key
            for key in differing_keys(alike)
            if key not in derived
            and not any(f".{key}.".startswith(f".{s}.") or s.endswith(key) for s in swept)
        ]
        if others:
            return [f"The runs of {alike[0].method} also differ in: {_some(others)}."]
    return []


def _odd_ones(what: str, runs: Sequence[Run], differ: Callable[[Run, Run], bool]) -> str | None:
    """A line on the runs that differ from the first one that any differs from."""
    for first in runs:
        if odd := [run.name for run in runs if differ(first, run)]:
            return f"{what} from {first.name}'s in: {_some(odd)}."
    return None


def _differ(section: str, one: Run, other: Run) -> bool:
    keys = {key for key in one.settings | other.settings if f"{key}.".startswith(f"{section}.")}
    if section in USUAL_GROUND:
        keys -= {".".join(key) for key in (*one.own_keys, *other.own_keys)}
    return any(one.settings.get(key) != other.settings.get(key) for key in keys)


def _topologies_differ(one: Run, other: Run) -> bool:
    if one.seed != other.seed and one.setting("network.capacity_spread"):
        return False  # Each seed draws its capacities.
    return bool(one.outline and other.outline and one.outline.differs_from(other.outline))


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + rest
