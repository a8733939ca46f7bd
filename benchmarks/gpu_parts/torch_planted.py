"""PyTorch: rows against planted costs, and whether the host still runs ahead of the GPU."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

import layerclock
from gpu_parts import planted, torch_models
from gpu_parts.check import Check


class Products(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, matrix: Any, forward: int, backward: int) -> Any:
        context.matrix, context.products = matrix, backward
        return planted.multiply(x, matrix, forward)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return planted.multiply(gradient, context.matrix, context.products), None, None, None


class Costly(nn.Module):
    def __init__(self, matrix: Any, products: tuple[int, int]) -> None:
        super().__init__()
        self.matrix, self.products = matrix, products

    def forward(self, x: Any) -> Any:
        return Products.apply(x, self.matrix, *self.products)


class Multiplier:
    def __init__(self, check: Check, device: str) -> None:
        self.x, self.matrix = (torch.from_numpy(a).to(device) for a in planted.operands(check))
        layers = {name: Costly(self.matrix, each) for name, each in planted.PRODUCTS.items()}
        self.model = nn.Sequential(OrderedDict(layers))

    def multiply(self, products: int) -> None:
        planted.multiply(self.x, self.matrix, products)

    def step(self) -> None:
        self.model(self.x.detach().requires_grad_()).backward(self.x)

    def wait(self) -> None:
        if self.x.is_cuda:
            torch.cuda.synchronize()


def run(check: Check) -> None:
    multiplier = Multiplier(check, torch_models.device_for(check))
    untouched = planted.host_share(multiplier)
    model = layerclock.instrument(multiplier.model)
    planted.check_rows(check, "PyTorch", model, multiplier, planted.PRODUCTS, share=0.5)
    planted.check_waiting(check, "PyTorch", multiplier, untouched)
    layerclock.remove(model)
