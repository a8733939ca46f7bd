"""Join a counted step to the timed ones, and hold each row against the roofline."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from layerclock._analysis.costs import children_of
from layerclock._analysis.ledger import Count, Tally
from layerclock._model.profile import Profile, Row
from layerclock._model.records import Shape
from layerclock._model.work import Bound, Costs, Flops, Memory, Roofline, Work

_UNSEEN = "a call that the counted step did not make"
_MOST_NAMED = 3

RooflineFor: TypeAlias = Callable[[Profile, Sequence[str]], Roofline | None]  # and the data types


def with_costs(
    profile: Profile,
    counts: Sequence[Count],
    shapes: Counter[Shape | None],
    numbers: Mapping[str, int],
    weights: Mapping[int | None, Memory],
    roofline_for: RooflineFor,
) -> Profile:
    """`shapes` are those of the steps' batches, and `numbers` those of the rows."""
    count, scale = _choose(counts, profile, _median_shape(shapes))
    roofline = roofline_for(profile, _dtypes_of(count)) if count else None
    is_fused = bool(count and count.execution in ("xla", "inductor"))
    calls = {row.path: count.calls[numbers[row.path]] if count else 0 for row in profile}
    repeats = {row.path: row.calls / n for row in profile if row.calls and (n := calls[row.path])}
    usual = statistics.median(repeats.values() or [1])

    def held(number: int | None, has_gradient: bool) -> Memory:
        memory = weights.get(number, Memory())
        if profile.mode != "train":
            return Memory(memory.weights)
        memory = memory if has_gradient else replace(memory, gradients=0)
        return replace(memory, saved=round(scale * count.saved[number]) if count else 0)

    def with_own(row: Row) -> Row:
        number = numbers[row.path]
        row = replace(row, _memory=held(number, bool(row.backward or not row.forward)))
        if count is None:
            return row
        times = repeats.get(row.path, usual)
        forward, backward = (count.tallies.get((number, each), Tally()) for each in (False, True))
        if row.calls and count.calls and not (calls[row.path] or forward.ops):
            forward = backward = Tally(uncounted={_UNSEEN})
        work = partial(_work, scale=scale, repeats=times, roofline=roofline, is_fused=is_fused)
        return replace(
            row,
            _forward_work=work(forward) if row.forward else None,
            _backward_work=work(backward) if row.backward or backward.flops else None,
        )

    outside = _joined(x for (row, _), x in (count.tallies.items() if count else ()) if row is None)
    costs = Costs(
        work=_work(outside, scale, usual, roofline, is_fused) if count else None,
        memory=held(None, True),
        roofline=roofline,
        batch_shape=count.batch_shape if count else None,
        is_estimate=scale != 1,
    )
    rows = list(map(with_own, profile.layers))
    return replace(profile, layers=tuple(_with_sums(rows, bool(count))), _costs=costs)


def _median_shape(shapes: Counter[Shape | None]) -> Shape | None:
    """That of the step whose time is the median."""
    known = sorted((each for each in shapes if each is not None), key=_elements)
    left = sum(shapes[each] for each in known) / 2
    return next((each for each in known if (left := left - shapes[each]) <= 0), None)


def _elements(shape: Shape | None) -> int:
    return math.prod(size or 1 for size in shape or ())


def _choose(
    counts: Sequence[Count], profile: Profile, shape: Shape | None
) -> tuple[Count | None, float]:
    """The count that is most like the profile's steps, and by what to multiply its figures."""

    def ratio(count: Count) -> float:
        if shape is None or count.batch_shape is None:
            return 1
        if len(shape) != len(count.batch_shape):
            return _elements(shape) / _elements(count.batch_shape)
        pairs = [pair for pair in zip(shape, count.batch_shape, strict=True) if all(pair)]
        return _elements(tuple(a for a, _ in pairs)) / _elements(tuple(b for _, b in pairs))

    has_backward = profile.phases.backward is not None
    alike = [x for x in counts if x.has_backward == has_backward and x.mode in (None, profile.mode)]
    best = min(
        alike,
        key=lambda each: (each.execution != profile.execution, abs(math.log(ratio(each)))),
        default=None,
    )
    return best, ratio(best) if best else 1


def _dtypes_of(count: Count) -> list[str]:
    flops = _joined(count.tallies.values()).flops
    return [dtype for dtype, _ in flops.most_common()] or ["float32"]


def _joined(tallies: Iterable[Tally]) -> Tally:
    whole = Tally()
    for each in tallies:
        whole.flops.update(each.flops)
        whole.bytes += each.bytes
        whole.traffic += each.traffic
        whole.ops += each.ops
        whole.uncounted |= each.uncounted
    return whole


def _work(
    tally: Tally, scale: float, repeats: float, roofline: Roofline | None, is_fused: bool
) -> Work:
    """`scale` is for another size of batch, and `repeats` for more calls."""
    work = Work(
        Flops(round(tally.flops.total() * scale * repeats)),
        round(tally.bytes * scale * repeats),
        round(tally.traffic * scale * repeats),
        round(tally.ops * repeats),
        tuple(sorted(tally.uncounted)),
    )
    if roofline is None or tally.uncounted:
        return work
    arithmetic = scale * repeats * sum(n / roofline.peak(x) for x, n in tally.flops.items())
    # A compiler fuses the small ops around a product, so that their temporaries never move.
    traffic = work.bytes if is_fused and work.flops else work.traffic
    limits: dict[Bound, float] = {
        "arithmetic": arithmetic,
        "memory": traffic / roofline.bandwidth(traffic / (work.ops or 1)),
        "launches": work.ops * roofline.launch,
    }
    least = max(arithmetic, work.bytes / roofline.bandwidth(tally.bytes * scale))
    return replace(
        work, least=least, bound=max(limits, key=limits.__getitem__) if work.ops else None
    )


def _with_sums(rows: Sequence[Row], is_counted: bool) -> list[Row]:
    """The public figures include a row's children."""
    children, below = children_of(rows), dict[str, list[Row]]()
    for row in reversed(rows):
        below[row.path] = [row, *(x for child in children[row.path] for x in below[child.path])]

    def summed(row: Row) -> Row:
        family = below[row.path]
        memory = Memory.sum(each._memory for each in family if each._memory)
        forward = [each._forward_work for each in family if each._forward_work]
        backward = [each._backward_work for each in family if each._backward_work]
        seconds = sum(each.median for each in (row.forward, row.backward) if each)
        return replace(
            row,
            forward_flops=_flops(forward),
            backward_flops=_flops(backward),
            param_bytes=memory.weights,
            saved_bytes=memory.saved if is_counted else None,
            efficiency=efficiency([*forward, *backward], seconds),
            note="; ".join(filter(None, [row.note, _uncounted_note(row)])) or None,
        )

    return list(map(summed, rows))


def _flops(works: Sequence[Work]) -> Flops | None:
    is_whole = works and not any(each.uncounted for each in works)
    return Flops(sum(each.flops for each in works)) if is_whole else None


def least_seconds(works: Sequence[Work]) -> float | None:
    known = [each.least for each in works if each.least is not None]
    return sum(known) if len(known) == len(works) else None


def efficiency(works: Sequence[Work], seconds: float) -> float | None:
    """A cache or a fused kernel can beat the roofline, which counts as 1."""
    least = least_seconds(works)
    return min(least / seconds, 1.0) if least and seconds else None


def _uncounted_note(row: Row) -> str | None:
    works = filter(None, (row._forward_work, row._backward_work))
    ops = sorted({op for work in works for op in work.uncounted})
    others = f" and {len(ops) - _MOST_NAMED} more" * (len(ops) > _MOST_NAMED)
    return f"the FLOPs of {', '.join(ops[:_MOST_NAMED])}{others} cannot be counted" if ops else None
