"""What a marked program calls as it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from layerclock import _core
from layerclock._frameworks.torch import node_owners, private_torch, tensors
from layerclock._frameworks.torch.compiled import private_dynamo
from layerclock._frameworks.torch.compiled.binding import Binding, Markers
from layerclock._frameworks.torch.compiled.counting import CountedRun
from layerclock._frameworks.torch.tracker import INDUCTOR, thread
from layerclock._model.records import Signal
from layerclock._runtime.kernels import Kernel, Op
from layerclock._runtime.registry import guarded, stop_timing

_KEY = "layerclock.bindings"
_Writes: TypeAlias = Sequence[tuple[Markers, int, int]]  # with the thread and the stream


class Run:
    """One call of a graph. It runs one marked program, or several if DDP has cut it, or none."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.bindings, self.programs = bindings, 0
        self._first_node = private_torch.next_node_number()

    @guarded
    def hand_on(self, outputs: Any) -> None:
        """Tell the backward programs, through their autograd nodes, which modules they are for."""
        numbers = range(self._first_node, private_torch.next_node_number())
        ends = (each.grad_fn for each in tensors.tensors_in(outputs)) if numbers else ()
        nodes = node_owners.nodes_behind(
            ends, set(), lambda x: private_torch.number_of(x) in numbers
        )
        for node in islice(filter(private_dynamo.is_compiled_node, nodes), self.programs):
            node.metadata[_KEY] = self.bindings


class _Thread(threading.local):
    run: Run | None = None


running = _Thread()


class Program:
    def __init__(
        self, is_backward: bool, kernels: list[list[tuple[Any, ...]]], op_table: str | None
    ) -> None:
        self._is_backward, self._op_table = is_backward, op_table
        self._kernels = [Kernel([Op(*op) for op in ops]) for ops in kernels]
        self._has_run = False

    def start(self) -> Callable[[int], object]:
        """The function that writes this run's markers, given their number."""
        return self._start() or int

    @guarded
    def _start(self) -> Callable[[int], None] | None:
        counts_calls = False
        if self._is_backward:
            node = private_dynamo.running_node()
            bindings = node.metadata.get(_KEY, ()) if node else ()
        elif run := running.run:
            bindings, counts_calls = run.bindings, not run.programs
            run.programs += 1
        else:
            return None
        tracker, writes = thread.tracker, []
        for binding in bindings:
            if (at := tracker.positions.get(replica := binding.replica)) and at.owner:
                if not self._has_run:  # it has just been compiled, or loaded
                    replica.journal.signal(Signal.WARM_UP)
                start = tracker.backward_start[replica].attribution if self._is_backward else None
                markers = binding.markers(self, self._kernels, start, counts_calls)
                writes.append((markers, tracker.thread_id, tracker.stream_number(replica)))
        counted = self._counted_runs(bindings, counts_calls) if tracker.is_counted else ()
        self._has_run = True
        if counted:
            return partial(self._mark_and_count, writes, counted)
        return partial(_mark, writes) if writes else None

    def _counted_runs(self, bindings: Sequence[Binding], counts_calls: bool) -> list[CountedRun]:
        runs = []
        for counter in thread.tracker.counters():
            if not self._has_run:
                counter.note_compiling()
            elif (table := self._op_table) is None:
                counter.note_unlisted_code()
            else:
                own = next((x for x in bindings if x.replica.session is counter.session), None)
                runs.append(CountedRun(counter, table, own, self._is_backward, counts_calls))
        return runs

    def _mark_and_count(self, writes: _Writes, counted: Sequence[CountedRun], number: int) -> None:
        _mark(writes, number)
        for each in counted if number == len(self._kernels) else ():
            each.end()


def _mark(writes: _Writes, number: int) -> None:
    try:
        for markers, thread_id, stream in writes:
            if stamps := markers[number]:
                _core.write(stamps, thread_id, stream, INDUCTOR)
    except Exception as error:
        stop_timing(error)
