"""Parse the command line, and carry out the commands that work on saved profiles."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Sequence
from importlib import metadata

import layerclock
from layerclock._cli import doctor, live, saved_model, script
from layerclock._errors import gist, log
from layerclock._export import saving
from layerclock._export.tables.changes import as_shown
from layerclock._export.tables.lines import SORTS
from layerclock._export.text import printable
from layerclock._model.records import TENSORFLOW_EXECUTIONS

_FORMATS = "The suffix picks the format: .json, .html, .png, .svg, .trace.json, .prof or .csv"
_FAILED_GATE, _ERROR, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(
        _with_cprofile_path(sys.argv[1:] if arguments is None else arguments)
    )
    try:
        for path in getattr(options, "output", ()):
            saving.check(path)
        status: int = options.command(options)
        sys.stdout.flush()
    except (layerclock.LayerclockError, ValueError) as error:
        print(f"layerclock: {printable(str(error))}", file=sys.stderr)
        return _ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:  # Python's own status would be that of a failed gate
        log.debug("layerclock: internal error", exc_info=error)
        print(
            f"layerclock: stopped by {type(error).__name__}: {printable(gist(error))}",
            file=sys.stderr,
        )
        return _ERROR
    return status


def _show(options: argparse.Namespace) -> int:
    profile = layerclock.load(options.profile)
    view = {name: getattr(options, name) for name in ("sort", "top", "depth", "by_type", "group")}
    if options.lifecycle:
        profile.lifecycle.print_stats()
    else:
        print(profile.table(**view) if options.all or any(view.values()) else profile)
    return 0


def _export(options: argparse.Namespace) -> int:
    profile = layerclock.load(options.profile)
    for path in options.output:
        profile.save(path)
    return 0


def _compare(options: argparse.Namespace) -> int:
    sides = options.runs or [options.before, options.after]
    if len(sides) != 2 or not all(sides) or (options.runs and (options.before or options.after)):
        raise ValueError(
            "compare takes two files, or several runs as in: --before a1.json a2.json "
            "--after b1.json b2.json"
        )
    comparison = layerclock.compare(*sides)
    print(comparison)
    if options.fail_above is None:
        return 0
    if not comparison._is_conclusive:
        raise layerclock.LayerclockError("too few steps were timed for --fail-above. Run more.")
    if slower := comparison.regressions(options.fail_above):
        names = printable(", ".join(as_shown(each, comparison) for each in slower))
        print(
            f"layerclock: more than {options.fail_above * 100:g}% slower: {names}", file=sys.stderr
        )
        return _FAILED_GATE
    if comparison._may_hide(options.fail_above):
        raise layerclock.LayerclockError(
            "cannot tell a regression from a change in the machine. Run both sides again on one "
            "quiet machine, best several times each."
        )
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(_count(size.strip()) for size in text.replace("x", ",").split(","))


def _percentage(text: str) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not text.endswith("%") or not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 10%")
    return number / 100


def _with_cprofile_path(arguments: Sequence[str]) -> list[str]:
    """`--cprofile` may stand alone, and must not then take the script for its value."""
    result = list(arguments)
    for index, argument in enumerate(result):
        if argument.endswith(".py") or argument == "-m":  # the rest is the script's
            break
        if argument == "--cprofile" and not "".join(result[index + 1 : index + 2]).endswith(
            ".prof"
        ):
            result[index] = "--cprofile="
            break
    return result


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("layerclock", description="Find the layer that is slow.")
    parser.add_argument("--version", action="version", version=metadata.version("layerclock"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(command=function)
        return added

    run = command("run", script.run, "Run a script, and time the models that it runs.")
    model = command("model", saved_model.run, "Time a saved .keras model on generated input.")
    for timing in (run, model):
        add = timing.add_argument
        add(
            "-o", "--output", action="append", default=[], metavar="FILE", help=f"Save. {_FORMATS}."
        )
        add("--every", type=_count, default=1, metavar="N", help="Time one step in N.")
        add("--depth", type=_count, metavar="N", help="Time layers down to this depth.")
        add("--only", action="append", metavar="GLOB", help="Time the layers whose path matches.")
        fused_help = "Time compiled steps as they are fused, or keep their layers apart."
        add("--fused", action=argparse.BooleanOptionalAction, help=fused_help)
        add("--costs", action="store_true", help="Also count FLOPs and memory.")

    add = run.add_argument
    add("--steps", type=_count, metavar="N", help="Stop the script after N steps past its first.")
    add("--cprofile", metavar="[FILE.prof]", help="Also save Python's own profile.")
    add("-m", dest="is_module", action="store_true", help="Run a module, as python -m does.")
    add("script", help="A Python file, or with -m a module.")
    add("arguments", nargs=argparse.REMAINDER, help="Passed to the script.")

    add = model.add_argument
    add("file", help="A .keras file. It is loaded in safe mode.")
    add("--batch-size", type=_count, default=32, metavar="N", help="Default: 32.")
    add("--steps", type=_count, default=30, metavar="N", help="After warm-up. Default: 30.")
    add("--mode", choices=("train", "predict"), default="train", help="Default: train.")
    add("--execution", choices=TENSORFLOW_EXECUTIONS, help="Default: as Keras chooses.")
    shape_help = "Without the batch size, such as 224,224,3. Once for each input."
    add("--input-shape", type=_shape, action="append", metavar="SIZES", help=shape_help)

    add = command("show", _show, "Print a saved profile.").add_argument
    add("profile", help="A .json file.")
    add("--sort", choices=SORTS, help="Rank layers by their own time.")
    add("--top", type=_count, metavar="N", help="Show the N slowest layers.")
    add("--depth", type=_count, metavar="N", help="Fold deeper layers into their parents.")
    add("--by-type", action="store_true", help="Show one line for each type of layer.")
    add("--group", action="store_true", help="Add repeated blocks up, as for a large model.")
    add("--all", action="store_true", help="Show the whole tree, however long.")
    add("--lifecycle", action="store_true", help="Show the tree of the fit instead.")

    add = command(
        "watch", live.watch, "Show a profile live, while a run keeps saving it."
    ).add_argument
    add("profile", help="A .json file, as given to save_to or to run -o.")

    add = command("export", _export, "Convert a saved profile.").add_argument
    add("profile", help="A .json file.")
    add("output", nargs="+", help=f"{_FORMATS}.")

    add = command("compare", _compare, "Show what changed between two saved profiles.").add_argument
    add("runs", nargs="*", metavar="BEFORE AFTER", help="Two .json files.")
    for side in ("before", "after"):
        several = f"Instead, one or more runs from {side} the change."
        add(f"--{side}", nargs="+", action="extend", default=[], metavar="FILE", help=several)
    gate_help = "Exit with 1 if anything is this much slower beyond noise, and with 2 if undecided."
    add("--fail-above", type=_percentage, metavar="10%", help=gate_help)

    command("build", doctor.build, "Compile what this TensorFlow or PyTorch needs, if anything.")
    command("doctor", doctor.doctor, "Print versions, devices and clocks, and run a self-test.")
    return parser
