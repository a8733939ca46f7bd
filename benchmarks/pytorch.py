"""PyTorch: overhead beside torch.profiler, and how much of the backward pass has a layer.

Usage: python benchmarks/pytorch.py. It uses a GPU if there is one. Run it on a quiet machine.
"""

import contextlib
import random
import statistics
import sys
import time

import torch
import torchvision

import layerclock

MOST_OVERHEAD, LEAST_ATTRIBUTED = 1.05, 0.95
ROUNDS, STEPS = 40, 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = (256, 3, 224, 224) if DEVICE == "cuda" else (9, 3, 64, 64)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Trainer:
    """One model serves every contender, so that where its weights lie in memory favours none."""

    def __init__(self):
        self.model = torchvision.models.resnet18(num_classes=10).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.x, self.y = torch.randn(BATCH).to(DEVICE), torch.randint(10, BATCH[:1]).to(DEVICE)

    def step(self):
        """Return a stopwatch's seconds around `backward`."""
        self.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(self.x), self.y)
        start = now()
        loss.backward()
        seconds = now() - start
        self.optimizer.step()
        return seconds

    def seconds(self, contender):
        """A step's, after one of warm-up. The profiler's include the time to stop it."""
        if contender == "layerclock":
            layerclock.instrument(self.model)
        self.step()
        start = now()
        with (
            torch.profiler.profile() if contender == "torch.profiler" else contextlib.nullcontext()
        ):
            for _ in range(STEPS):
                self.step()
        seconds = (now() - start) / STEPS
        layerclock.remove(self.model)
        return seconds


def overhead(trainer):
    contenders = ["untouched", "control", "layerclock", "torch.profiler"]
    shuffler = random.Random(0)
    rounds = [
        {each: trainer.seconds(each) for each in shuffler.sample(contenders, len(contenders))}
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


def attributed(trainer):
    layerclock.instrument(trainer.model)
    stopwatch = [trainer.step() for _ in range(31)][1:]
    rows = layerclock.report(trainer.model).layers
    layerclock.remove(trainer.model)
    share = sum(row.backward.total for row in rows if row.depth == 1) / sum(stopwatch)
    timed = sum(bool(row.forward and row.backward) for row in rows)
    print(f"{timed} of {len(rows)} modules are timed, and hold {share:.1%} of the backward pass")
    return share


if __name__ == "__main__":
    resnet = Trainer()
    met = [overhead(resnet) < MOST_OVERHEAD, attributed(resnet) >= LEAST_ATTRIBUTED]
    sys.exit(not all(met))
