"""What ended each round, worked out from when its tasks ended."""

from typing import Any

import pandas as pd

from flserver.config import LEAST_DEADLINE_S
from testbed.report.results import PHASES

#: The tables' rounding, and the little by which measured phases may overlap.
SLACK_S = 0.01


def round_ends(
    rounds: pd.DataFrame, tasks: pd.DataFrame, deadline_s: float | None
) -> dict[str, list[Any]]:
    """Columns with a value for each round; tasks are named by their index.

    `last` is the last task to arrive of those that the round waited for or, if it waited for
    none in particular, of all; -1 if none arrived. `overdue` lists the synchronous tasks that
    were still running at its end, and `at_deadline` says whether it lasted to its deadline.
    """
    ends_s = tasks["start_s"] + tasks[PHASES].sum(axis=1, min_count=1)
    arrivals = ends_s.dropna().sort_values()
    is_awaited = (tasks["mode"] == "sync") & (tasks["outcome"] != "failed")
    awaited = dict(iter(ends_s[is_awaited].groupby(tasks["round"])))
    columns: dict[str, list[Any]] = {"last": [], "overdue": [], "at_deadline": []}
    for number, end_s, duration_s in rounds[["round", "end_s", "duration_s"]].to_numpy():
        own = awaited.get(number)
        if own is None:
            first, last = arrivals.searchsorted([end_s - duration_s + SLACK_S, end_s + SLACK_S])
            arrived, overdue = arrivals.iloc[first:last], []
        else:
            in_time = own <= end_s + SLACK_S
            arrived, overdue = own[in_time], own.index[~in_time].tolist()
        is_idle = arrived.empty or arrived.max() < end_s - SLACK_S
        is_long = duration_s >= (deadline_s or LEAST_DEADLINE_S) - SLACK_S
        columns["last"].append(-1 if arrived.empty else int(arrived.idxmax()))
        columns["overdue"].append(overdue)
        columns["at_deadline"].append(
            bool(is_long and (overdue or (own is None and deadline_s and is_idle)))
        )
    return columns
