"""PyTorch: overhead beside torch.profiler, and how much of the backward pass has a layer.

Usage: python benchmarks/pytorch.py. It uses a GPU if there is one. Run it on a quiet machine.
"""

import random
import statistics
import sys

import torch
import torchvision
from torch_training import Trainer

import layerclock

MOST_OVERHEAD, LEAST_ATTRIBUTED = 1.05, 0.95
ROUNDS, STEPS = 40, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = (256, 3, 224, 224) if DEVICE == "cuda" else (9, 3, 64, 64)


def overhead(trainer):
    contenders = ["untouched", "control", "layerclock", "torch.profiler"]
    shuffler = random.Random(0)
    rounds = [
        {
            each: trainer.seconds(each, STEPS)
            for each in shuffler.sample(contenders, len(contenders))
        }
        for _ in range(ROUNDS)
    ]
    untouched = statistics.median(r["untouched"] for r in rounds)
    print(f"An untouched step takes {untouched * 1e3:.0f} ms")
    ratios = {
        each: statistics.median(r[each] / r["untouched"] for r in rounds) for each in contenders[1:]
    }
    for each, ratio in ratios.items():
        print(f"  {each:15}{ratio:.3f}")
    return ratios["layerclock"]


def backward_seconds(trainer):
    loss = trainer.loss()
    start = trainer.now()
    loss.backward()
    return trainer.now() - start


def attributed(trainer):
    layerclock.instrument(trainer.model)
    stopwatch = [backward_seconds(trainer) for _ in range(31)][1:]
    rows = layerclock.report(trainer.model).layers
    layerclock.remove(trainer.model)
    share = sum(row.backward.total for row in rows if row.depth == 1) / sum(stopwatch)
    timed = sum(bool(row.forward and row.backward) for row in rows)
    print(f"{timed} of {len(rows)} modules are timed, and hold {share:.1%} of the backward pass")
    return share


if __name__ == "__main__":
    with torch.device(DEVICE):
        model = torchvision.models.resnet18(num_classes=10)
        resnet = Trainer(model, torch.randn(BATCH), torch.randint(10, BATCH[:1]))
    met = [overhead(resnet) < MOST_OVERHEAD, attributed(resnet) >= LEAST_ATTRIBUTED]
    sys.exit(not all(met))
