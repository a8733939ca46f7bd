"""The public functions. Each picks the framework of a model and hands over."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from layerclock import _core
from layerclock._analysis import comparing, merging
from layerclock._errors import optional_import
from layerclock._export import rank_files
from layerclock._export.loading import load
from layerclock._frameworks import autosave
from layerclock._frameworks.dispatch import KERAS, TENSORFLOW, active_frameworks, framework_for
from layerclock._frameworks.versions import keras_backend
from layerclock._frameworks.watch import Watch
from layerclock._model.comparison import Comparison
from layerclock._model.profile import Profile
from layerclock._model.records import MODES, Mode
from layerclock._runtime.scopes import Kind, Scope
from layerclock._runtime.selection import Selection

Model = TypeVar("Model")
Tensors = TypeVar("Tensors")
Recording: TypeAlias = Profile | str | os.PathLike[str]


def instrument(
    model: Model,
    *,
    every: int = 1,
    depth: int | None = None,
    only: str | Iterable[str] | None = None,
    fused: bool | None = None,
    costs: bool = False,
    save_to: str | os.PathLike[str] | None = None,
) -> Model:
    """Start timing the layers of `model`, and return that same model.

    Calling it again replaces the settings and starts a new recording.

    Args:
        model: A Keras model on any backend, built or compiled or neither, a `tf.Module`,
            a `torch.nn.Module`, a fastai `Learner`, or a module of Flax or Equinox.
        every: Time one step in this many. The others run untouched.
        depth: Time layers down to this level of nesting; 1 is the model's own layers.
        only: Time just the layers whose path, such as "block/conv", matches a glob pattern.
        fused: For compiled steps. True times the program exactly as the compiler fused it, and
            False keeps the layers apart. None is fused, unless that would hide one layer's
            convolution or product in another's kernel.
        costs: Also count each layer's FLOPs and memory, and hold its time against the machine's.
        save_to: Keep the profile in this file, such as "profile.json", while training runs.
    """
    path = None if save_to is None else autosave.checked_path(save_to)
    framework = framework_for(model)
    session = framework.instrument(model, Selection.parse(every, depth, only, fused, costs))
    autosave.close_stopped()
    if path is not None:
        autosave.start(session, rank_files.path_for(path, framework.rank()))
    return model


def report(model: object, mode: Mode | None = None) -> Profile:
    """Return a snapshot of what has been timed so far. Training may still be running.

    Args:
        model: An instrumented model.
        mode: "train", "test" or "predict". By default the first of these that ran.
    """
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be 'train', 'test' or 'predict', not {mode!r}.")
    return framework_for(model).report(model, mode)


def reset(model: object) -> None:
    """Forget what was recorded for `model`, and keep timing it."""
    framework_for(model).reset(model)


def remove(model: object) -> None:
    """Stop timing `model` and forget what was recorded. Does nothing if it is not instrumented."""
    framework_for(model).remove(model)
    autosave.close_stopped()


def compare(
    before: Recording | Iterable[Recording], after: Recording | Iterable[Recording]
) -> Comparison:
    """Say what changed between two profiles, or saved ones, and which changes are only noise.

    Either side may be a list of runs. Several tell a busy machine from a regression far better.
    """
    return comparing.compare(_profiles_in(before), _profiles_in(after))


def _profiles_in(side: Any) -> list[Profile]:
    runs = list(side) if isinstance(side, list | tuple | set | Iterator) else [side]
    if not runs:
        raise ValueError("compare was given an empty list. Pass at least one run on each side.")
    for given in runs:
        if not isinstance(given, Profile | str | os.PathLike):
            raise TypeError(
                f"compare takes profiles or their paths, not a {type(given).__name__}. "
                "For a model, pass layerclock.report(model)."
            )
    return [each if isinstance(each, Profile) else load(each) for each in runs]


def merge(profiles: Iterable[Profile] | Profile) -> Profile:
    """Combine the profiles of the workers of one job, given in the order of the workers.

    The result has the figures of the slowest replica and all replicas in `.replicas`. Printed, it
    shows in which layers and phases that replica is behind. Profiles can be sent with `pickle`.

    Under `torch.distributed`, every rank may instead call this with its own profile, and gets the
    merged one. A process that runs alone gets its own back.
    """
    if isinstance(profiles, Profile):
        if "torch.distributed" not in sys.modules:
            return profiles
        from layerclock._frameworks.torch import ranks

        return ranks.gather(profiles) or profiles
    workers = list(profiles) if isinstance(profiles, Iterable) else [None]
    given = [worker for worker in workers if isinstance(worker, Profile)]
    if len(given) < len(workers):
        raise TypeError(
            "merge takes a list of profiles, one from layerclock.report on each worker."
        )
    if not given:
        raise ValueError("merge was given no profiles. Pass one for each worker.")
    return merging.merge(dict(enumerate(given)), len(given))


class profiling:
    """Time `model` within a `with` block, print the table, and remove the instrumentation.

    That includes any from before the block, with what it had recorded.
    `every`, `depth`, `only`, `fused` and `costs` are as for `instrument`. The result stays in
    `.profile`.
    """

    def __init__(
        self,
        model: object,
        *,
        every: int = 1,
        depth: int | None = None,
        only: str | Iterable[str] | None = None,
        fused: bool | None = None,
        costs: bool = False,
    ) -> None:
        self._model = model
        self._watch = Watch(Selection.parse(every, depth, only, fused, costs))

    @property
    def profile(self) -> Profile | None:
        """What has been timed so far; None before the first step."""
        return self._watch.profile

    def __enter__(self) -> profiling:
        self._watch.start(self._model)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._watch.stop()
        self._watch.show()


# The next two are classes because AutoGraph would try to convert a function.


class _Block:
    _kind, _name = Kind.STEP_BLOCK, ""

    def __init__(self) -> None:
        self._open: list[list[AbstractContextManager[object]]] = []  # it may be entered again

    def __enter__(self) -> None:
        scopes = [each.enter(Scope(self._kind, name=self._name)) for each in active_frameworks()]
        self._open += [scopes]
        try:
            for scope in scopes:
                scope.__enter__()
        except BaseException as error:  # an `ExitStack` would have a gap in which Ctrl-C can strike
            self.__exit__(type(error), error, None)
            raise

    @_core.repeat_if_interrupted
    def __exit__(self, *exception: Any) -> None:
        for scope in reversed(self._open[-1]):
            scope.__exit__(*exception)
        del self._open[-1]


class step(_Block):
    """Count all of a `with` block as one step of each instrumented model that it calls.

    Without it, a step of your own loop is one call of the model and its backward pass, with any
    calls of its layers from outside.
    """


class region(_Block):
    """Time a `with` block of your own code, and its gradient, as a row called `name`."""

    def __init__(self, name: str) -> None:
        _check_name(name, "region", "region('augment')")
        super().__init__()
        self._kind, self._name = Kind.REGION, name


def mark(x: Tensors, name: str) -> Tensors:
    """Start a stage of a TensorFlow layer's call, and return `x` to go on computing with.

    What is computed from here to the next mark, or to the end of the layer, is a child row `name`,
    forward and backward. While no model is instrumented, this returns `x` itself.

    Args:
        x: The tensor that the stage starts from, or a list, tuple or dict of them.
        name: The name of its row.
    """
    _check_name(name, "stage", "mark(x, 'attention')")
    for framework in active_frameworks():
        x = framework.mark(x, name)
    return x


mark.autograph_info__ = None  # type: ignore[attr-defined]  # so that AutoGraph leaves it alone


def callback_class() -> Any:
    """Keras 3's kind of callback, which tf_keras takes too."""
    if "tf_keras" in sys.modules:
        TENSORFLOW.load()
    else:
        KERAS[keras_backend(optional_import("keras", "layerclock.Callback"))].load()
    from layerclock._frameworks.keras.callback import Callback

    return Callback


def _check_name(name: object, kind: str, example: str) -> None:
    if not isinstance(name, str):
        given = repr(name) if name is None else f"a {type(name).__name__}"
        raise TypeError(f"A {kind} needs a name, as in {example}, not {given}.")
    if not name or "/" in name:
        raise ValueError(
            f"{name!r} cannot name a {kind}. Use a name without '/', which separates a path."
        )
