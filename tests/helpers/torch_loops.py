"""What the tests of PyTorch's loops and trainers share."""

import time

import torch
from torch import nn


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


class Noting(torch.utils.data.Dataset):
    def __init__(self, length, note, pack=lambda x: x):
        self.length, self.note, self.pack = length, note, pack

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.note("fetch")
        return self.pack(torch.full((4,), index / self.length))


class Charges:
    """Notes when things last happened, to find the span of the profile that holds each."""

    def __init__(self):
        self.times = {}

    def note(self, name):
        self.times[name] = time.monotonic()

    def phases(self, profile):
        spans = [each for each in profile.events if not each.path]
        return {
            name: next((each.phase for each in spans if each.start <= at <= each.end), None)
            for name, at in self.times.items()
        }
