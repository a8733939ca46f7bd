"""Concrete ML: do the rows add up to a stopwatch, and follow the bootstrap counts?

Usage: python benchmarks/encrypted.py. Run it on a quiet machine.
"""

import statistics
import sys
import time

import torch
from concrete import fhe
from concrete.ml.torch.compile import compile_torch_model
from torch import nn

import layerclock

MOST_ERROR, MOST_UNEVENNESS = 0.03, 0.15
RUNS = 7


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.conv_act = nn.Conv2d(1, 4, 2), nn.ReLU()
        self.hidden = nn.ModuleList([nn.Linear(36, 24), nn.ReLU(), nn.Linear(24, 8), nn.ReLU()])
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.conv_act(self.conv(x)).flatten(1)
        for layer in self.hidden:
            x = layer(x)
        return self.head(x)


def main():
    torch.manual_seed(0)
    images, model = torch.randn(100, 1, 4, 4), layerclock.instrument(Net())
    one_set = fhe.Configuration(parameter_selection_strategy=fhe.ParameterSelectionStrategy.MONO)
    quantized = compile_torch_model(model, images, n_bits=2, configuration=one_set)
    circuit = quantized.fhe_circuit
    secret, stopwatch = circuit.encrypt(quantized.quantize_input(images[:1].numpy())), []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        circuit.run(secret)
        stopwatch.append(time.perf_counter() - start)
    profile = layerclock.report(model)
    print(profile, end="\n\n")

    rows = sum(row.forward.total for row in profile if row.depth == 1 and row.forward)
    error = (rows + profile._outside["forward"].total) / sum(stopwatch[1:]) - 1
    print(f"The rows are {error:+.2%} off a stopwatch around run (limit {MOST_ERROR:.0%})")
    costs = {row.path: row.forward.median / row.bootstraps for row in profile if row.bootstraps}
    for path, seconds in costs.items():
        print(f"  {path:10}{profile[path].bootstraps:4} bootstraps of {seconds * 1e3:.1f} ms")
    unevenness = max(abs(each / statistics.median(costs.values()) - 1) for each in costs.values())
    print(
        f"A bootstrap's cost is within {unevenness:.1%} of the median (limit {MOST_UNEVENNESS:.0%})"
    )
    return abs(error) <= MOST_ERROR and unevenness <= MOST_UNEVENNESS


if __name__ == "__main__":
    sys.exit(not main())
