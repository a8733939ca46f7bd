"""PyTorch under torch.compile: the same weights, a row for each product, and the overhead."""

import os
from functools import partial

import torch
from torch import nn
from torch_training import Trainer

import layerclock
from gpu_parts import overhead_ratios, planted, torch_models
from gpu_parts.check import Check

STEPS = 4
MOST_UNOWNED = 0.02


def run(check: Check) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this
    torch.use_deterministic_algorithms(True)
    device = torch_models.device_for(check)
    (untouched := _trainer(check, device)).train(STEPS)
    timed = _trainer(check, device)
    layerclock.instrument(timed.model)
    timed.train(STEPS)
    _check_rows(check, layerclock.report(timed.model))
    layerclock.remove(timed.model)

    pairs = zip(untouched.model.parameters(), timed.model.parameters(), strict=True)
    differing = sum(not torch.equal(*pair) for pair in pairs)
    verdict = f"after {STEPS} steps, {differing} weights differ from the twin's"
    print(verdict)
    check.save("compiled weights", {"differing": differing}, verdict if differing else None)

    # Each `instrument` and `remove` has the model compiled again, from the cache, in the warm-up.
    turn = partial(timed.seconds, steps=1 if check.rehearse else 50, warm_up=2)
    overhead_ratios.compare(check, "compiled", turn, share=0.7)


def _trainer(check: Check, device: str) -> Trainer:
    """A rehearsal has only products, as compiling other kernels for a CPU takes a minute."""
    torch.manual_seed(0)
    with torch.device(device):
        if check.rehearse:
            model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2)))
            trainer = Trainer(model, torch.randn(8, 64), torch.randint(64, (8,)))
        else:
            tokens = torch.randint(8192, (16, 512))
            trainer = Trainer(torch_models.Transformer(2, 768, 8192), tokens, tokens.flatten())
    trainer.model.compile()
    return trainer


def _check_rows(check: Check, profile: layerclock.Profile) -> None:
    print(profile)
    planted.check_profile(check, "compiled", profile)
    untimed = [x.path for x in profile if x.type == "Linear" and not (x.forward and x.backward)]
    unowned = profile._unowned.total / profile.step.total if profile._unowned else 0.0
    problem = None
    if untimed or not profile.fused:
        problem = f"the program has no markers for {', '.join(untimed) or 'any layer'}"
    elif unowned > MOST_UNOWNED:
        problem = f"{unowned:.1%} of a step has no sure owner"
    check.save("compiled rows", {"untimed": untimed, "unowned": unowned}, problem)
