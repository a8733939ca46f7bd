"""JAX: a transformer's rows, whether any bit changes, and the overhead beside jax.profiler."""

from jax_training import Trainer, Transformer

import layerclock
from gpu_parts import jax_planted, overhead_ratios, planted
from gpu_parts.check import Check

STEPS = 4


def run(check: Check) -> None:
    jax_planted.set_up(check)
    sizes = ((1, 16), (2, 4)) if check.rehearse else ((2, 768), (16, 512))
    timed = Trainer(Transformer, *sizes, fused=True)
    untouched, control = (Trainer(Transformer, *sizes) for _ in range(2))
    trainers = {"untouched": untouched, "control": control, "layerclock": timed}
    for trainer in trainers.values():
        trainer.seconds(STEPS)
    print(profile := layerclock.report(timed.model))
    planted.check_profile(check, "JAX", profile)
    untimed = [x.path for x in profile if x.type == "Linear" and not (x.forward and x.backward)]
    check.save("JAX rows", untimed, f"no time for {', '.join(untimed)}" if untimed else None)

    # A GPU's scatter adds in any order, so even the control may differ.
    differing = {name: trainers[name].differs_from(untouched) for name in ("layerclock", "control")}
    print(verdict := f"after {STEPS} steps, arrays that differ from the twin's: {differing}")
    is_ours = differing["layerclock"] and not differing["control"]
    check.save("JAX weights", differing, verdict if is_ours else None)

    steps = 1 if check.rehearse else 30
    step = overhead_ratios.compare(check, "JAX", lambda x: trainers[x].seconds(steps), share=0.5)
    ratio = untouched.seconds_under_profiler(steps) / step
    overhead_ratios.add_profiler(check, "JAX", "jax.profiler", ratio)
