"""The instrumented models of PyTorch."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from layerclock._frameworks.torch import anatomy
from layerclock._runtime.registry import Registry
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

if TYPE_CHECKING:
    from layerclock._frameworks.concrete.runs import Runs

COMPILED = (
    "Code under torch.compile is fused and calls no module, so it cannot be timed by layer. Run "
    "the model uncompiled while you time it, as under torch.compiler.set_stance('force_eager')."
)


class TorchSession(Session):
    def __init__(self, model: Any, selection: Selection) -> None:
        super().__init__(model, selection, anatomy)
        self.calls = 0
        self.encrypted: Runs | None = None  # once Concrete ML has compiled the model
        self.waits_for_ranks = isinstance(model, torch.nn.parallel.DistributedDataParallel)

    def advice(self) -> str:
        usual = f"Call the model first, as model(x) and not model.forward(x). {COMPILED}"
        for_fhe = "For FHE, call compile_torch_model after instrument() and run that. Otherwise: "
        return for_fhe + usual if "concrete.ml" in sys.modules else usual


sessions: Registry[TorchSession] = Registry("PyTorch")
