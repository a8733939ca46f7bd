"""Put markers between the kernels of a labelled program, as lines of its Python wrapper.

    layerclock_program = layerclock_programs.Program(False, [[(1, 4096, 4096)], ...], op_table)

    def call(args):
        layerclock_mark = layerclock_program.start()
        layerclock_mark(0)
        extern_kernels.addmm(...)
        layerclock_mark(1)
        ...

The program holds all that its markers need, so it also works when it comes from a cache.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from typing import Any

from layerclock._errors import log
from layerclock._frameworks.torch.compiled import (
    kernel_ops,
    labels,
    op_table,
    private_inductor,
    programs,
)
from layerclock._frameworks.torch.compiled.private_inductor import Wrapper
from layerclock._runtime.kernels import Op
from layerclock._runtime.registry import guarded


@cache
def install() -> None:
    """For good, as a backward pass is compiled when it first runs, which may be after `remove`.

    The hooks leave a graph without labels as it is.
    """
    with ExitStack() as undo:
        private_inductor.install(undo, _marker_for, labels.cache_key, labels.before_replacing)
        undo.pop_all()


@guarded
def _marker_for(wrapper: Wrapper) -> _Marker | None:
    is_labelled = any(map(labels.label_of, wrapper.graph_module.graph.nodes))
    return _Marker(wrapper) if is_labelled and wrapper.can_hold_markers else None


class _Marker:
    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = wrapper
        self._kernels: list[list[Op]] = []
        wrapper.add_line("layerclock_mark = layerclock_program.start()")

    def before_kernel(self, origins: list[Any], may_hold_product: bool) -> None:
        """Kernels that follow each other and have the same one owner count as one."""
        ops = guarded(kernel_ops.ops_of)(origins, may_hold_product) or [Op(None, 0)]
        last = self._kernels[-1] if self._kernels else []
        if last and len({op.group for op in (*last, *ops)}) == 1:
            last += ops
        else:
            self._add_marker()
            self._kernels.append(ops)

    def finish(self) -> None:
        self._add_marker()
        table = [list(map(tuple, ops)) for ops in self._kernels]
        self._wrapper.add_global_line(f"import {programs.__name__} as layerclock_programs")
        arguments = self._wrapper.is_backward, table, self._op_table()
        program = f"layerclock_programs.Program{arguments}"
        self._wrapper.add_global_line(f"layerclock_program = {program}")

    def _op_table(self) -> str | None:
        """Without it, the program is still timed."""
        try:
            return op_table.table_of(self._wrapper)
        except Exception as error:
            log.debug("layerclock: a compiled program cannot be counted", exc_info=error)
            return None

    def _add_marker(self) -> None:
        self._wrapper.add_line(f"layerclock_mark({len(self._kernels)})")
