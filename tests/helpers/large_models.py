"""Made-up profiles of models with repeated blocks."""

import dataclasses

from made_up import Script


def script_for(layers, rest=None, steps=5):
    """By path, a layer's type and its own forward time. Its backward pass takes twice that."""
    costs = {f"forward {path}": time for path, (_, time) in layers.items()}
    for path, (kind, time) in reversed(layers.items()):
        costs |= {} if kind == "Identity" else {f"backward {path}": 2 * time}
    script = Script(list(layers), [kind for kind, _ in layers.values()])
    for _ in range(steps):
        script.step(costs | (rest or {}))
    return script


def model_of(layers, rest=None, steps=5):
    return script_for(layers, rest, steps).profile()


def transformer_layers(factors=None, blocks=12):
    """In both passes, the MLPs take 144 ms, attention 108 and the head 18."""
    block = {
        "": ("Block", 0.001),
        "/attn": ("Attention", 1.5),
        "/attn/qkv": ("Linear", 1.5),
        "/drop": ("Identity", 0.001),
        "/mlp": ("Mlp", 0.001),
        "/mlp/fc1": ("Linear", 2),
        "/mlp/fc2": ("Linear", 2),
    }
    layers = {"blocks": ("Sequential", 0.001)}
    layers |= {f"blocks/{n}{part}": each for n in range(blocks) for part, each in block.items()}
    layers["head"] = ("Linear", 6)
    return {x: (kind, time * (factors or {}).get(x, 1)) for x, (kind, time) in layers.items()}


def transformer(factors=None, blocks=12):
    return model_of(transformer_layers(factors, blocks), {"optimizer": 90})


def changed(profile, path, **fields):
    rows = (dataclasses.replace(row, **fields) if row.path == path else row for row in profile)
    return dataclasses.replace(profile, layers=tuple(rows))
