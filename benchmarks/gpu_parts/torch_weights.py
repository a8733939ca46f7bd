"""PyTorch: are the trained weights those of an untouched twin, bit for bit?"""

import os
from typing import Any

import torch

import layerclock
from gpu_parts import planted, torch_models
from gpu_parts.check import Check

STEPS = 3


def run(check: Check) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this
    torch.use_deterministic_algorithms(True)
    device = torch_models.device_for(check)
    for name in torch_models.MODELS:
        untouched = _trained(check, device, name, instrumented=False)
        differing = {
            label: sum(
                not torch.equal(tensor, untouched[key])
                for key, tensor in _trained(check, device, name, label == "instrumented").items()
            )
            for label in ("instrumented", "control")
        }
        verdict = (
            f"after {STEPS} steps, {differing['instrumented']} of {len(untouched)} weights and "
            f"buffers differ from the twin's; in a second untouched model {differing['control']} do"
        )
        print(f"{name}: {verdict}")
        check.save(name, {"differing": differing}, verdict if any(differing.values()) else None)


def _trained(check: Check, device: str, name: str, instrumented: bool) -> dict[str, Any]:
    trainer = torch_models.MODELS[name](check, device, torch_models.LAUNCH_BOUND)
    if instrumented:
        layerclock.instrument(trainer.model)
    for _ in range(STEPS):
        with layerclock.step():
            trainer.train(1)
    if instrumented:
        planted.check_profile(check, name, layerclock.report(trainer.model))
        layerclock.remove(trainer.model)
    return trainer.model.state_dict()
