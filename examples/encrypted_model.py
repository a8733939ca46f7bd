"""Time each layer of a small CNN as it runs on encrypted data, with Concrete ML."""

import torch
from concrete.ml.torch.compile import compile_torch_model
from torch import nn

import layerclock


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.conv_act = nn.ReLU()
        self.hidden = nn.ModuleList([nn.Linear(18, 12), nn.ReLU(), nn.Linear(12, 4), nn.ReLU()])
        self.classify = nn.Linear(4, 2)

    def forward(self, images):
        x = self.conv_act(self.conv(images)).flatten(1)
        for layer in self.hidden:
            x = layer(x)
        return self.classify(x)


def main():
    torch.manual_seed(0)
    images = torch.randn(100, 1, 5, 5)

    model = layerclock.instrument(SmallCnn())
    encrypted = compile_torch_model(model, images, n_bits=3, rounding_threshold_bits=3)
    encrypted.forward(images[:5].numpy(), fhe="execute")  # one run for each image
    print(layerclock.report(model))


if __name__ == "__main__":
    main()
