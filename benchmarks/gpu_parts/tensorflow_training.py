"""TensorFlow under `fit`: the trained weights, and the overhead."""

from typing import Any

import compiled
import keras
import models
import numpy as np
import overhead
from costs import COMPILE

import layerclock
from gpu_parts import overhead_ratios, planted
from gpu_parts.check import Check
from gpu_parts.tensorflow_planted import find_gpu

TOLERANCE = 1e-5  # markers change the fusion, and a GPU's sums come in no fixed order


def run_weights(check: Check) -> None:
    find_gpu(check)
    name = "tiny" if check.rehearse else "transformer"
    for execution in COMPILE:
        untouched, *others = (
            _trained(check, name, execution, each) for each in (False, True, False)
        )
        instrumented, control = (float(np.abs(each - untouched).max()) for each in others)
        verdict = (
            f"weights differ from the twin's by at most {instrumented:.1e} "
            f"(limit {TOLERANCE:.0e}), and a second untouched model's by {control:.1e}"
        )
        print(f"{name}, {execution}: {verdict}")
        figures = {"instrumented": instrumented, "control": control}
        check.save(f"{name}, {execution}", figures, None if instrumented <= TOLERANCE else verdict)


def _trained(check: Check, name: str, execution: str, instrumented: bool) -> Any:
    keras.utils.set_random_seed(0)
    models.RANDOM = np.random.default_rng(0)
    model, x, y = models.compiled(name, execution)
    if instrumented:
        layerclock.instrument(model)
    model.fit(models.repeated(x, y), steps_per_epoch=3, shuffle=False, verbose=0)
    if instrumented:
        planted.check_profile(check, f"{name}, {execution}", layerclock.report(model))
        layerclock.remove(model)
    return np.concatenate([each.ravel() for each in model.get_weights()])


def run_overhead(check: Check) -> None:
    """Under XLA, which is Keras's default on a GPU."""
    find_gpu(check)
    names, large = (["tiny"], 2) if check.rehearse else (["resnet", "transformer"], 64)
    found = {}
    for name in names:
        for size, copies in (("large batch", large), ("launch-bound", 1)):
            title, plain = f"{name}, {size}", overhead.Runner(name, "xla", None, copies)
            fused, apart = (overhead.Runner(name, "xla", 1, copies, fused=x) for x in (True, False))
            found[title] = plain, _compare(check, f"{title}, fused", plain, fused)
            _compare(check, f"{title}, not fused", plain, apart)
            _check_owners(check, title, layerclock.report(fused.subject))
    for title, (plain, untouched) in found.items():
        ratio = overhead.under_profiler(plain, "train", 10) / untouched
        overhead_ratios.add_profiler(check, title, "TensorFlow's profiler", ratio)


def _check_owners(check: Check, title: str, profile: layerclock.Profile) -> None:
    unowned, estimated = compiled.shares(profile)
    verdict = (
        f"fused {profile.fused}, no sure owner {unowned:.2%}, in shared kernels {estimated:.1%}"
    )
    print(f"{title}: {verdict}")
    is_good = profile.fused and (check.rehearse or unowned < compiled.LIMIT)
    figures = {"no sure owner": unowned, "in shared kernels": estimated}
    check.save(f"{title}, owners", figures, None if is_good else verdict)


def _compare(check: Check, title: str, plain: overhead.Runner, timed: overhead.Runner) -> float:
    def seconds_of(contender: str) -> float:
        return (timed if contender == "layerclock" else plain).seconds_a_step("train", 20)

    seconds_of("untouched"), seconds_of("layerclock")  # to compile
    return overhead_ratios.compare(check, title, seconds_of, share=0.04)
