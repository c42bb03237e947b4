"""The answer in words. A winner is named only where paired seeds show one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from testbed.report.standings import (
    CONFIDENCE,
    Estimate,
    Standing,
    common_time_s,
    pairs,
    score_lead,
    targets,
    time_ratio,
    time_unit,
)

#: A lead that would be printed as none is none.
LEAST_RATIO, LEAST_POINTS = 1.005, 0.0005
_ONE_SEED = "One seed cannot show a winner."


@dataclass(frozen=True)
class Verdict:
    text: str
    #: The label of the method whose confidence interval puts it ahead of every other.
    winner: str | None = None


def spread(values: Sequence[float], unit: str = "") -> str:
    """The mean to three figures and, of several values, the sample standard deviation."""
    if not values:
        return "-"
    mean = fmean(values)
    places = 0 if mean >= 100 and unit != "%" else 1 if mean >= 10 else 2
    deviation = f" ± {stdev(values):,.{places}f}" if len(values) > 1 else ""
    return f"{mean:,.{places}f}{deviation}{unit}"


def headline(ranking: Sequence[Standing]) -> str:
    return verdict(ranking).text


def verdict(ranking: Sequence[Standing]) -> Verdict:
    """Judge by the time to the target or, where nobody reached one, by score at equal time."""
    if not ranking[0].times_s:
        return _by_score(ranking)
    best, *rivals = ranking
    answer = f"{best.label} reaches {_aim(ranking)}"
    seconds = time_unit(ranking)
    if best.misses:
        answer += f" on only {len(best.times_s)} of {_runs(best)}, there in "
        others = "; no method reaches it on all" * bool(rivals)
        return Verdict(f"{answer}{spread([fmean(best.times_s)])} {seconds}{others}.")
    answer += f" in {spread([best.mean_time_s])} {seconds}"
    if not rivals:
        return Verdict(f"{answer}.")

    ratios = {rival: time_ratio(rival, best) for rival in rivals}
    doubtful = [rival for rival, ratio in ratios.items() if not _is_clear(ratio, LEAST_RATIO)]
    rival = min(doubtful or rivals, key=lambda one: getattr(ratios[one], "mean", math.inf))
    ratio, codecs = ratios[rival], unequal_codecs(best, rival)
    theirs = f"{spread([rival.mean_time_s])} s"
    if ratio is None:
        why = "had another target" if pairs(best, rival) else "ran on other seeds"
        return Verdict(f"No clear winner: {answer}, but {rival.label} {why}.")
    if rival.misses:
        missed = f"stopped short of it on {rival.misses} of {_runs(rival)}"
        answer += f"; {rival.label} {missed} and needs more than {theirs}"
        if doubtful:
            return Verdict(f"No clear winner: {answer}.{codecs}")
        interval = _interval(f"{ratio.low:.2f} or more", ratio)
        return Verdict(
            f"{answer}, over {ratio.mean:.2f} times as long {interval}.{codecs}", best.label
        )
    if ratio.seeds == 1:
        return Verdict(f"{answer} and {rival.label} in {theirs}. {_ONE_SEED}{codecs}")
    interval = _interval(f"{ratio.low:.2f} to {ratio.high:.2f}", ratio)
    if doubtful:
        both = f"{answer} and {rival.label} in {theirs}, a ratio of {ratio.mean:.2f}"
        return Verdict(f"No clear winner: {both} {interval}.{codecs}")
    sooner = f"{ratio.mean:.2f} times sooner than {rival.label}"
    return Verdict(f"{answer}, {sooner} {interval}.{codecs}", best.label)


def _by_score(ranking: Sequence[Standing]) -> Verdict:
    best, *rivals = ranking
    at_s, seconds = common_time_s(ranking), time_unit(ranking)
    when = f"{spread([at_s])} {seconds}"
    if not rivals and not best.runs[0].finished:
        aim = f", on its way to {_aim(ranking)}" if targets(ranking) else ""
        so_far = _score(best, at_s)
        return Verdict(f"{best.label} has not finished: after {when} it has {so_far}{aim}.")
    if not rivals and targets(ranking):
        return Verdict(
            f"{best.label} did not reach {_aim(ranking)} in {spread([best.mean_time_s])} "
            f"{seconds}{_best_score(best)}."
        )
    lead_in = "No target was set."
    if targets(ranking):
        lead_in = f"No method reached {_aim(ranking)}."
    answer = f"After {when}, {best.label} has {_score(best, at_s)}"
    if not rivals:
        return Verdict(f"{lead_in} {answer}.")

    leads = {rival: score_lead(best, rival, at_s) for rival in rivals}
    least = LEAST_POINTS if best.metric.is_accuracy else math.ulp(0)
    doubtful = [rival for rival, lead in leads.items() if not _is_clear(lead, least)]
    rival = min(doubtful or rivals, key=lambda one: getattr(leads[one], "mean", math.inf))
    lead, codecs = leads[rival], unequal_codecs(best, rival)
    answer = f"{lead_in} {answer} and {rival.label} {_score(rival, at_s)}"
    if lead is None:
        return Verdict(f"{answer}; no seed has an evaluation of both by then.")
    if lead.seeds == 1:
        return Verdict(f"{answer}. {_ONE_SEED}{codecs}")
    gap = f"{100 * lead.mean:.1f} points "
    gap += _interval(f"{100 * lead.low:.1f} to {100 * lead.high:.1f}", lead)
    if not best.metric.is_accuracy:
        gap = f"{lead.mean:.3g} " + _interval(f"{lead.low:.3g} to {lead.high:.3g}", lead)
    if doubtful:
        return Verdict(f"{answer}: no clear winner, at a gap of {gap}.{codecs}")
    return Verdict(f"{answer}: a lead of {gap}.{codecs}", best.label)


def _is_clear(estimate: Estimate | None, least: float) -> bool:
    return estimate is not None and estimate.low >= least


def _interval(limits: str, estimate: Estimate) -> str:
    return f"({CONFIDENCE:.0%} confidence interval {limits}, {estimate.seeds} paired seeds)"


def _runs(standing: Standing) -> str:
    count = len(standing.runs)
    return f"{count} {'run' if standing.pooled else 'seed'}{'s' * (count > 1)}"


def _aim(ranking: Sequence[Standing]) -> str:
    """The target, with the window over which it is met and the run that it came from."""
    metric = ranking[0].metric
    form, words = (".1f", "{1}% {0}") if metric.is_accuracy else (".4g", "{0} {1}")
    aims = [format(metric.scale * aim, form).removesuffix(".0") for aim in targets(ranking)]
    runs = [run for one in ranking for run in one.runs]
    notes = [f"a {runs[0].window}-round mean"] * (runs[0].window > 1)
    if reference := next((run for run in runs if run.entry.target_share), None):
        share = reference.entry.target_share or 0
        part = f"{100 * share:g}%" if metric.sign > 0 else f"within {100 * (1 - share):g}%"
        notes.append(f"{part} of {reference.method}'s best")
    span = " to ".join(dict.fromkeys(aims[:1] + aims[-1:]))
    aim = words.format(metric.name, span) if aims else "the target"
    return aim + f" ({'; '.join(notes)})" * bool(notes)


def _score(standing: Standing, time_s: float) -> str:
    """A single evaluation may pass a target that the window's mean has not reached."""
    if not (values := standing.scores_at(time_s)):
        return "no evaluation"
    aims, metric = targets([standing]), standing.metric
    is_past = any(metric.sign * (round(fmean(values), 3) - aim) >= 0 for aim in aims)
    note = " in a single round" * (is_past and standing.runs[0].window > 1)
    return metric.show(fmean(values)) + note


def _best_score(standing: Standing) -> str:
    """Rounded down, so that a near miss does not read as the target."""
    values = [run.best_score for run in standing.runs if run.best_score is not None]
    if not values:
        return ", with too few evaluations to judge"
    what = "such mean" if standing.runs[0].window > 1 else standing.metric.name
    if not standing.metric.is_accuracy:
        return f"; its best {what} is {fmean(values):.6g}"
    return f"; its best {what} is {math.floor(1000 * fmean(values) + 1e-9) / 10}%"


def unequal_codecs(one: Standing, other: Standing) -> str:
    """A sentence to append, if the two did not send their models alike."""
    if not one.codec or not other.codec or one.codec == other.codec:
        return ""
    ours, theirs = (
        "no codec" if s.codec == "none" else f"the {s.codec} codec" for s in (one, other)
    )
    return f" {one.label} had {ours} and {other.label} {theirs}."
