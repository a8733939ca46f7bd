"""`layerclock model`: time a saved Keras model on generated input."""

from __future__ import annotations

import argparse
from dataclasses import replace

from rich.console import Console
from rich.progress import track

import layerclock
from layerclock._errors import LayerclockError
from layerclock._frameworks.dispatch import framework_for
from layerclock._frameworks.keras import saved_model

_NOTE = "The input is random. The optimizer, Adam, and the loss, a mean square, are stand-ins."


def run(options: argparse.Namespace) -> int:
    model = saved_model.load(options.file)
    layerclock.instrument(
        model,
        every=options.every,
        depth=options.depth,
        only=options.only,
        fused=options.fused,
        costs=options.costs,
    )
    values = framework_for(model).layer_runner("Timing a saved model").random_values
    x = saved_model.generated_input(model, values, options.batch_size, options.input_shape or ())
    try:
        step = saved_model.step_of(model, x, options.mode, options.execution)
        for _ in track(range(options.steps + 1), "Timing", console=Console(stderr=True)):
            step()
    except Exception as error:
        raise LayerclockError(
            f"The model did not run on generated input: {saved_model.root_cause(error)}"
        ) from error
    profile = layerclock.report(model, options.mode)
    if options.mode == "train":
        profile = replace(profile, notes=(*profile.notes, _NOTE))
    for path in options.output:
        profile.save(path)
    print(profile)
    return 0
