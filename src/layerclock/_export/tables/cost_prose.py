"""Sentences on work and efficiency."""

from __future__ import annotations

from collections.abc import Sequence

from layerclock._analysis.headroom import EFFICIENT, Account, throughput
from layerclock._export.text import ESTIMATE, dimensions, duration, percent, scaled, size
from layerclock._model.work import Costs, Roofline

_WASTEFUL = 4  # the bytes that its ops move, over those that must
_BEYOND_PEAK = 1.1
_MOST_NAMED = 3


def roofline_legend(costs: Costs, unit_name: str) -> str:
    if not (roofline := costs.roofline):
        return "The roofline has not been measured, which layerclock.report does after training."
    time = f"the {unit_name} a step" if unit_name else "the time"
    return (
        f"Lost is {time} beyond what a layer's FLOPs and bytes take at the roofline of "
        f"{described(roofline)}."
    )


def described(roofline: Roofline) -> str:
    peaks = (f"{scaled(each.flops, 'FLOP/s')} in {each.dtype}" for each in roofline.peaks)
    memory, cache = (scaled(roofline.bandwidths[each].bytes, "B/s") for each in (-1, 0))
    cached = f", or {cache} from a cache" * (cache != memory)
    return f"{roofline.device}: {', '.join(peaks)} and {memory}{cached}"


def warning(costs: Costs) -> str | None:
    if costs.work is None:
        return "No step like these has been counted yet, so there are no FLOPs or saved tensors."
    if costs.roofline and costs.roofline.was_busy:
        return (
            "Other processes were busy while the roofline was measured, so efficiencies may be "
            "too high. The next run measures it again."
        )
    return None


def estimates(costs: Costs) -> str | None:
    if not costs.is_estimate:
        return None
    counted = f"a batch of {dimensions(costs.batch_shape)}" if costs.batch_shape else "a batch"
    return f"Work and saved tensors are scaled from {counted} to the median one."


def step_work(step: Account, costs: Costs) -> str | None:
    if not step.flops:
        return None
    speed, of_peak = throughput(step, costs.roofline)
    mark = "at least " if step.uncounted else ESTIMATE * costs.is_estimate
    sentence = f"A step does {mark}{scaled(step.flops, 'FLOP')}, at {scaled(speed, 'FLOP/s')}"
    if of_peak is None:
        return f"{sentence}."
    if of_peak > _BEYOND_PEAK:
        return (
            f"{sentence}. That is above the roofline, so the efficiencies are too high. Delete it "
            "from layerclock's cache to have it measured again."
        )
    return f"{sentence}: {percent(min(of_peak, 1))} of the peak."


def most_to_gain(ranked: Sequence[tuple[str, Account]]) -> str | None:
    """`ranked` has names and accounts, those that may lose the most first."""
    known = [(name, each) for name, each in ranked if each.lost]
    if not known:
        return None
    name, account = known[0]
    share = f", at {percent(account.efficiency)} efficiency" if account.efficiency else ""
    sentence = f"{name} loses {duration(account.lost or 0)} a step{share}. {_why(account)}"
    for other, larger in known[1:2]:
        if larger.most_lost > account.most_lost and larger.efficiency:
            sentence += f" {other} loses more, but already runs at {percent(larger.efficiency)}."
    first, unknown = ranked[0]
    if unknown.uncounted:
        ops = ", ".join(unknown.uncounted[:_MOST_NAMED])
        return f"{first} has no efficiency, since {ops} cannot be counted. Of the rest, {sentence}"
    return f"Most to gain: {sentence}"


def _why(account: Account) -> str:
    if account.bound is None:
        return "It runs no op, so that time goes to Python or to waiting."
    bound = f"It is bound by {account.bound}"
    if (account.efficiency or 0) >= EFFICIENT:
        return f"{bound}, and near that limit: only less work or a narrower data type helps much."
    if account.bound == "launches":
        return f"{bound}, with {account.ops:,} small ops: use fewer and larger ones, or compile it."
    if account.bound == "memory" and account.traffic > _WASTEFUL * account.bytes:
        return (
            f"{bound}: its ops touch {size(account.traffic)} where {size(account.bytes)} would do. "
            "Use one op for all of it, or fuse them."
        )
    return f"{bound}, yet far from that limit: try another memory layout, size or data type."
