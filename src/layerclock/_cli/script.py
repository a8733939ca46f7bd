"""`layerclock run`: run a script as Python would, and report on the models that it runs."""

from __future__ import annotations

import argparse
import cProfile
import marshal
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from layerclock._cli.stopping import StepLimit, exiting_on_sigterm
from layerclock._errors import LayerclockError, log
from layerclock._export import saving
from layerclock._export.rank_files import Rank, path_for
from layerclock._frameworks.script_watch import ScriptWatch
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


def run(options: argparse.Namespace) -> int:
    if not (options.is_module or os.path.isfile(options.script)):
        raise LayerclockError(f"There is no script {options.script!r}. Check the path.")
    # The script may change the working folder.
    outputs = [Path(each).absolute() for each in options.output]
    python_profile = None
    if options.cprofile is not None:
        python_profile = Path(options.cprofile or f"{Path(options.script).stem}.cprofile.prof")
        saving.check_folder(python_profile := python_profile.absolute())

    live = next((path for path in outputs if saving.suffix_of(path) == ".json"), None)
    watch = ScriptWatch(
        Selection.parse(options.every, options.depth, options.only, options.fused, options.costs),
        live,
    )
    limit = StepLimit(options.steps, watch.sessions) if options.steps else None
    profiler, process = cProfile.Profile(), os.getpid()
    with exiting_on_sigterm():
        try:
            if python_profile:
                profiler.enable()
            return _execute(options.script, options.arguments, options.is_module)
        finally:  # also when the script calls `sys.exit`, whose status is passed on
            profiler.disable()
            if limit:
                limit.cancel()
            if os.getpid() == process:  # and not a fork of it
                _report(watch.finish(), outputs)
                if python_profile:
                    profiler.create_stats()
                    stats = marshal.dumps(profiler.stats)
                    _try_to_save(python_profile, lambda to: saving.write(to, stats))


def _execute(script: str, arguments: Sequence[str], is_module: bool) -> int:
    sys.argv = [script, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _report(profiles: Sequence[Profile], outputs: Sequence[Path]) -> None:
    """Each rank of a job saves its own files, and the first prints all ranks' profile."""
    if not profiles:
        log.warning(
            "layerclock: nothing was timed: the script ran no Keras or PyTorch model. For Flax or "
            "Equinox, call layerclock.instrument(model) in the script."
        )
    rank = Rank.from_environment()
    for number, profile in enumerate(profiles, 1):
        for path in outputs:
            suffix = saving.suffix_of(path)
            numbered = path.with_name(f"{path.name[: -len(suffix)]}-{number}{suffix}")
            _try_to_save(path_for(numbered if number > 1 else path, rank), profile.save)
    for number, profile in enumerate(profiles):
        if shown := _of_all_ranks(profile, number, rank):
            print(f"\n{shown}")


def _of_all_ranks(profile: Profile, number: int, rank: Rank | None) -> Profile | None:
    if rank is None or "torch" not in sys.modules:
        return profile
    from layerclock._frameworks.torch import ranks

    return ranks.gather_at_exit(profile, str(number), rank)


def _try_to_save(path: Path, save: Callable[[Path], None]) -> None:
    try:
        save(path)
        print(f"layerclock: saved {str(path)!r}", file=sys.stderr)
    except LayerclockError as error:
        log.warning("layerclock: %s", error)
