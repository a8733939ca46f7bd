"""Hand each run of a marked program in a counted step to that step's recording."""

from __future__ import annotations

import sys

from layerclock._frameworks.torch.compiled import private_dynamo
from layerclock._frameworks.torch.compiled.binding import Binding
from layerclock._frameworks.torch.costs.counter import Counter
from layerclock._frameworks.torch.costs.op_log import op_log
from layerclock._frameworks.torch.costs.program_ops import ProgramRun, Variables
from layerclock._frameworks.torch.tracker import thread


class CountedRun:
    """It is made as the program starts. Without a binding, all is the work of its caller."""

    def __init__(
        self,
        counter: Counter,
        table: str,
        binding: Binding | None,
        is_backward: bool,
        counts_calls: bool,
    ) -> None:
        self._counter, self._table, self._is_backward = counter, table, is_backward
        entries = binding.entries() if binding else []
        owners = [at.attribution for at, _ in entries]
        if binding and is_backward:
            start = thread.tracker.backward_start[binding.replica].attribution
            owners = [each.mirrored(start) for each in owners]
        self._payers = [each.payer for each in owners]
        self._calls = entries if counts_calls else []
        try:
            self._first_op, self._before = op_log.length(), _variables_of_program()
        except Exception as error:
            counter.give_up(error)

    def end(self) -> None:
        try:
            if recording := self._counter.recording:
                after = _variables_of_program()
                run = ProgramRun(self._table, self._is_backward, self._payers, self._before, after)
                recording.add_program(run, self._first_op, self._calls)
        except Exception as error:
            self._counter.give_up(error)


def _variables_of_program() -> Variables:
    """Passing them to a marker would cost time in every step."""
    frame = sys._getframe()
    while "layerclock_program" not in frame.f_globals and frame.f_back:
        frame = frame.f_back
    with private_dynamo.locals_of(frame) as variables:
        return Variables(variables)
