"""Notice when Concrete ML compiles an instrumented module, and from then on time that circuit."""

from __future__ import annotations

import inspect
import sys
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from layerclock._errors import log, unsupported_versions
from layerclock._frameworks.patching import AfterImport, Function, patch
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.versions import check_concrete

_MODULE, _ENTRY = "concrete.ml.torch.compile", "_compile_torch_or_onnx_model"
_SAVED = (
    "layerclock: this circuit holds markers, which another process would print. Compile the one "
    "to deploy after layerclock.remove(model)."
)


def install(undo: ExitStack) -> None:
    """Concrete ML is not imported for this, and may not be installed."""

    def watch(module: Any) -> None:
        if _ENTRY not in vars(module):
            check_concrete()
        patch(undo, module, _ENTRY, _compile)

    if _MODULE in sys.modules:
        watch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, finder := AfterImport(_MODULE, watch))
        undo.callback(finder.withdraw)


def _compile(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if (session := sessions.get(id(model := given["model"]))) is None:
        return original(*args, **kwargs)
    check_concrete()
    try:
        from layerclock._frameworks.concrete import compiling, runs

        runs.library()
    except (ImportError, AttributeError, OSError) as error:
        raise unsupported_versions("Concrete ML", error) from error
    compiling.check_settings(given.get("configuration"), given.get("device", "cpu"))
    quantized_module, plan = compiling.compile_with_markers(partial(original, *args, **kwargs))

    session.encrypted = runs.Runs(model, session.selection, plan)
    server = quantized_module.fhe_circuit.server  # a simulation has another
    own = weakref.ref(server)
    server.run = partial(_run, weakref.ref(model), plan, own)
    server.save = partial(_save, own)
    return quantized_module


def _run(model: weakref.ref[Any], plan: Any, server: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(type(server()).run, server())
    runs = session.encrypted if (session := sessions.get(id(model()))) else None
    if runs is None:
        return run(*args, **kwargs)
    if runs.plan is not plan:
        runs.complain(
            "Only the circuit that was compiled last is timed. An earlier one has run too."
        )
        return run(*args, **kwargs)
    return runs.run(run, *args, **kwargs)


def _save(server: Any, /, *args: Any, **kwargs: Any) -> Any:
    log.warning(_SAVED)
    return type(server()).save(server(), *args, **kwargs)
