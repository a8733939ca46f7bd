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
from layerclock._frameworks.script_watch import ScriptWatch
from layerclock._model.profile import Profile
from layerclock._runtime.selection import Selection


def run(options: argparse.Namespace) -> int:
    if not os.path.isfile(options.script):
        raise LayerclockError(f"There is no script {options.script!r}. Check the path.")
    # The script may change the working folder.
    outputs = [Path(each).absolute() for each in options.output]
    python_profile = None
    if options.cprofile is not None:
        python_profile = Path(options.cprofile or f"{Path(options.script).stem}.cprofile.prof")
        saving.check_folder(python_profile := python_profile.absolute())

    live = next((path for path in outputs if saving.suffix_of(path) == ".json"), None)
    watch = ScriptWatch(Selection.parse(options.every, options.depth, options.only), live)
    limit = StepLimit(options.steps, watch.sessions) if options.steps else None
    profiler, process = cProfile.Profile(), os.getpid()
    with exiting_on_sigterm():
        try:
            if python_profile:
                profiler.enable()
            return _execute(options.script, options.arguments)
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


def _execute(script: str, arguments: Sequence[str]) -> int:
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _report(profiles: Sequence[Profile], outputs: Sequence[Path]) -> None:
    if not profiles:
        log.warning("layerclock: nothing was timed: the script ran no Keras model.")
    for number, profile in enumerate(profiles, 1):
        for path in outputs:
            suffix = saving.suffix_of(path)
            numbered = path.with_name(f"{path.name[: -len(suffix)]}-{number}{suffix}")
            _try_to_save(numbered if number > 1 else path, profile.save)
    for profile in profiles:
        print(f"\n{profile}")


def _try_to_save(path: Path, save: Callable[[Path], None]) -> None:
    try:
        save(path)
        print(f"layerclock: saved {str(path)!r}", file=sys.stderr)
    except LayerclockError as error:
        log.warning("layerclock: %s", error)
