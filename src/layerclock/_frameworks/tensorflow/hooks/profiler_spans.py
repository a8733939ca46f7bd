"""Show layers as named spans in the trace of TensorFlow's profiler.

The spans are made from the records once a step is over, so a marker costs no more for them, and
they nest on the line of the thread that ran the step. On a GPU they show the launches.
"""

from __future__ import annotations

import time

from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._analysis.intervals import Intervals, select
from layerclock._analysis.shared_kernels import back_dated
from layerclock._analysis.spans import nested_spans
from layerclock._frameworks.tensorflow.op import op_library
from layerclock._frameworks.tensorflow.session import sessions
from layerclock._model.records import Signal


def hand_over(thread_id: int, since: int) -> int:
    """Pass on a thread's records from position `since`, and return where they end.

    The profiler itself drops those from before it was started.
    """
    records, end, _ = _core.read(max(since, collector.position - _core.CAPACITY // 64))
    records = select(
        records, (records["thread_id"] == thread_id) & (records["code"] != Signal.WARM_UP)
    )
    add_span = op_library.load().layerclock_profiler_span
    shift = time.time_ns() - time.monotonic_ns()
    for session in list(sessions.values()):
        for replica in session.replicas:
            own = select(records, records["channel"] == replica.journal.channel)
            if len(own) < 2:
                continue
            intervals = Intervals.of([[back_dated(own)]], collector.pauses)
            on_host = intervals._replace(starts=intervals.host_starts, ends=intervals.host_ends)
            suffix = f", replica {replica.index}" if len(session.replicas) > 1 else ""
            for span in nested_spans(on_host, replica.journal.payers, session.tree.timed_paths()):
                name = f"{span.path} ({span.phase}{suffix})" if span.path else span.phase + suffix
                add_span(
                    name.encode(errors="backslashreplace"), span.start + shift, span.end + shift
                )
    return end
