"""Put the hooks into `torch.compile`, once the program imports it."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from layerclock._errors import gist, log
from layerclock._frameworks.patching import AfterImport, Function
from layerclock._frameworks.torch.compiled import markers, private_dynamo
from layerclock._frameworks.torch.compiled.graphs import Graph, run_update
from layerclock._frameworks.torch.compiled.outline import Outline
from layerclock._frameworks.torch.compiled.private_dynamo import Trace
from layerclock._frameworks.torch.session import TorchSession, sessions
from layerclock._frameworks.torch.tracker import thread
from layerclock._frameworks.versions import release
from layerclock._model.records import Signal
from layerclock._runtime.registry import guarded


def install(undo: ExitStack) -> None:
    if release(torch.__version__) < private_dynamo.FIRST_RELEASE:
        return
    if private_dynamo.MODULE in sys.modules:
        _hook_dynamo(undo)
    else:  # importing it takes seconds
        finder = AfterImport(private_dynamo.MODULE, lambda _: sessions.install(_hook_dynamo))
        sys.meta_path.insert(0, finder)
        undo.callback(finder.withdraw)


def forget_marked_code() -> None:
    """After the last model has been removed. A finalizer, which may run in Dynamo, must not."""
    if _State.has_compiled:
        _State.has_compiled = False
        private_dynamo.forget_compiled_code()


class _State:
    has_compiled = False


def _hook_dynamo(undo: ExitStack) -> None:
    try:
        with ExitStack() as hooks:
            private_dynamo.install(hooks, _compile_graph)
            private_dynamo.forget_compiled_code()  # it has no markers
            undo.enter_context(hooks.pop_all())
    except Exception as error:
        _give_up(error)
    else:
        TorchSession.sees_graphs = True
        undo.callback(setattr, TorchSession, "sees_graphs", False)


def _compile_graph(compile_it: Function, module: Any, trace: Trace) -> Any:
    _note_compiling()
    if thread.compiles_untouched:
        return compile_it()
    try:
        markers.install()
        optimizer = trace.optimizer()
        outline = Outline(module, trace, TorchSession.have_counted and not optimizer)
    except Exception as error:
        _give_up(error)
        return compile_it()
    _State.has_compiled = True
    if optimizer and not outline.calls:
        return partial(run_update, compile_it(), optimizer, trace.globals)
    return Graph(compile_it(), outline, trace.globals)


@guarded
def _note_compiling() -> None:
    for counter in thread.tracker.counters():
        counter.note_compiling()
    for session in list(sessions.values()):
        session.journal.signal(Signal.WARM_UP)
        if private_dynamo.is_in_compiled_autograd():
            session.complain("A backward pass under compiled autograd is not timed.")


def _give_up(error: Exception) -> None:
    log.debug("layerclock: no markers under torch.compile", exc_info=error)
    for session in list(sessions.values()):
        if session.counter:
            session.counter.note_lost_compiler()
        session.complain(
            f"Code under torch.compile is timed as a whole, as layerclock cannot follow the "
            f"compiler of PyTorch {torch.__version__} ({gist(error)})."
        )
