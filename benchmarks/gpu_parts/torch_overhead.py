"""PyTorch: a step with every layer timed, over an untouched one, a control and torch.profiler."""

import math
import statistics

from torch_training import Trainer

import layerclock
from gpu_parts import overhead_ratios, torch_models
from gpu_parts.check import Check
from gpu_parts.torch_models import LARGE, LAUNCH_BOUND
from layerclock import _core
from layerclock._analysis.collector import collector


def run_resnet(check: Check) -> None:
    _run(check, "ResNet-50")


def run_transformer(check: Check) -> None:
    _run(check, "transformer")


def _run(check: Check, name: str) -> None:
    device, found = torch_models.device_for(check), {}
    for size, share in ((LARGE, 0.45), (LAUNCH_BOUND, 0.6)):
        trainer = torch_models.MODELS[name](check, device, size)
        found[size] = trainer, _compare(check, f"{name}, {size}", trainer, share)
    for size, (trainer, untouched) in found.items():
        trainer.seconds("torch.profiler", steps=1)
        seconds = [trainer.seconds("torch.profiler", steps=3) for _ in check.rounds(3, 0.25)]
        ratio = statistics.median(seconds) / untouched
        overhead_ratios.add_profiler(check, f"{name}, {size}", "torch.profiler", ratio)


def _compare(check: Check, title: str, trainer: Trainer, share: float) -> float:
    steps = min(_steps_between_harvests(trainer), 1 if check.rehearse else 200)

    def seconds_of(contender: str) -> float:
        makes_events = contender == "layerclock"  # until the first harvest hands some back
        return trainer.seconds(contender, steps, warm_up=1 + steps * makes_events)

    return overhead_ratios.compare(check, title, seconds_of, share)


def _steps_between_harvests(trainer: Trainer) -> int:
    """A turn of that length pays once for reading the CUDA events, as a long run would."""
    layerclock.instrument(trainer.model)
    trainer.train(2)
    start = _core.position()
    trainer.train(1)
    records = _core.position() - start
    layerclock.remove(trainer.model)
    return math.ceil(collector.read_every / records)
