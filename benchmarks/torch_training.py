"""Train a PyTorch model on one batch, with a stopwatch around the steps."""

import contextlib
import time
from typing import Any

import torch

import layerclock


class Trainer:
    """One model serves every contender, so that where its weights lie in memory favours none."""

    def __init__(self, model: Any, x: Any, y: Any) -> None:
        self.model, self.x, self.y = model, x, y
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def now(self) -> float:
        """Once all that is queued has run."""
        if self.x.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def loss(self) -> Any:
        self.optimizer.zero_grad()
        return torch.nn.functional.cross_entropy(self.model(self.x), self.y)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.loss().backward()
            self.optimizer.step()

    def seconds(self, contender: str, steps: int, warm_up: int = 1, **settings: Any) -> float:
        """A step's. The profiler's include the time to stop it."""
        if contender == "layerclock":
            layerclock.instrument(self.model, **settings)
        self.train(warm_up)
        start = self.now()
        with (
            torch.profiler.profile() if contender == "torch.profiler" else contextlib.nullcontext()
        ):
            self.train(steps)
        seconds = (self.now() - start) / steps
        layerclock.remove(self.model)
        return seconds
