"""PyTorch: the rows of real models, beside torch.profiler's kernel times added up by module.

A row also holds the gaps between its kernels, so it is somewhat the longer of the two. On the CPU,
the profiler's operators stand in for kernels.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch_training import Trainer

import layerclock
from gpu_parts import planted, torch_models
from gpu_parts.check import Check

PASSES = ("forward", "backward")
MODULE, NODE = "module: ", "autograd::engine::evaluate_function: "
SHOWN = ("layer1/0/", "encoder/layers/0")  # in full, beside the top level; all rows are saved


def run(check: Check) -> None:
    device, results = torch_models.device_for(check), {}
    for name, build in torch_models.MODELS.items():
        trainer = build(check, device, torch_models.LARGE)
        trainer.train(2)
        layerclock.instrument(trainer.model)
        trainer.train(2 if check.rehearse else 20)
        profile = layerclock.report(trainer.model)
        layerclock.remove(trainer.model)
        print(profile.table(top=8), end="\n\n")
        planted.check_profile(check, name, profile)
        results[name] = trainer, profile
    for name, (trainer, profile) in results.items():
        _compare(check, name, profile, kernel_seconds(trainer, 1 if check.rehearse else 3))


def kernel_seconds(trainer: Trainer, steps: int) -> Counter[tuple[str, str]]:
    """A step's, by the path of the innermost module and by pass."""
    with ExitStack() as hooks:
        for name, module in trainer.model.named_modules():
            _annotate(hooks, module, MODULE + name.replace(".", "/"))
        with torch.profiler.profile() as profiler:
            trainer.train(steps)
            trainer.now()
    events = [each for each in profiler.events() if each.device_type.name == "CPU"]
    seconds: Counter[tuple[str, str]] = Counter()
    makers: dict[int, str | None] = {}  # of autograd nodes, by their sequence numbers
    maker = None
    for event in sorted(events, key=lambda each: each.time_range.start):
        if node := _enclosing(event, NODE):
            # A node that adds to a weight's gradient has no number, and follows its module's.
            maker = makers.get(node.sequence_nr) if node.sequence_nr >= 0 else maker
            path, which = maker, "backward"
        else:
            scope = _enclosing(event, MODULE)
            path, which = scope and scope.name.removeprefix(MODULE), "forward"
            makers[event.sequence_nr] = path  # the last operator to see a number made that node
        if path is not None:
            seconds[path, which] += _microseconds(event, trainer.x.is_cuda) / 1e6 / steps
    return seconds


def _annotate(hooks: ExitStack, module: Any, name: str) -> None:
    call = ExitStack()

    def enter(*_: Any) -> None:
        call.enter_context(torch.profiler.record_function(name))

    hooks.enter_context(module.register_forward_pre_hook(enter))
    hooks.enter_context(module.register_forward_hook(lambda *_: call.close()))


def _enclosing(event: Any, prefix: str) -> Any:
    while event is not None and not event.name.startswith(prefix):
        event = event.cpu_parent
    return event


def _microseconds(event: Any, on_gpu: bool) -> float:
    if on_gpu:  # an annotation has a span on the GPU too, which is no kernel
        return sum(each.duration for each in event.kernels if not each.name.startswith(MODULE))
    return event.self_cpu_time_total if event.name.startswith("aten::") else 0


def _compare(
    check: Check, name: str, profile: layerclock.Profile, kernels: Counter[tuple[str, str]]
) -> None:
    rows, own_difference, own_total, missing = {}, 0.0, 0.0, []
    print(f"{name + ', ms':40} forward  kernels backward  kernels")
    for row in profile:
        figures = rows[row.path] = {}
        for which in PASSES:
            whole, own = getattr(row, which), getattr(row, f"{which}_self")
            inside = [key for key in kernels if f"{key[0]}/".startswith(f"{row.path}/")]
            figures[which] = whole.median if whole else 0
            figures[f"{which}_kernels"] = sum(kernels[key] for key in inside if key[1] == which)
            own_total += kernels[row.path, which]
            own_difference += abs((own.median if own else 0) - kernels[row.path, which])
            missing += [row.path] * (whole is None and figures[f"{which}_kernels"] > 0)
        if row.depth == 1 or row.path.startswith(SHOWN):
            print(f"  {row.path:37}", *(f"{each * 1e3:8.3f}" for each in figures.values()))
    if not own_total:
        check.save(name, {"seconds": rows}, "torch.profiler recorded no kernels")
        return
    difference = own_difference / own_total
    print(f"  own times of all {len(rows)} rows differ by {difference:.1%} of the kernels' sum")
    problem = f"these have kernels but no time: {', '.join(missing)}" if missing else None
    check.save(name, {"seconds": rows, "difference": difference}, problem)
