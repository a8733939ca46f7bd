"""What `costs=True` adds to steady steps, and whether its ranking and its memory are right.

Usage: python benchmarks/counting.py tensorflow|pytorch|jax. Run it on a quiet machine.

Here "untouched" is a model that is timed without costs, and so is the control.
"""

import re
import runpy
import sys
from pathlib import Path

import turns

import layerclock

SECONDS = 60
CONTENDERS = {"untouched": False, "control": False, "costs=True": True}
MOST_MEMORY_ERROR = 0.05


def compare(name, turn):
    print(name)
    for each in CONTENDERS:
        turn(each)
    turns.compare(turn, list(CONTENDERS)[1:], SECONDS)


def most_to_gain(execution, width):
    """The README's slow pooling, or a Dense layer after it that takes longer?"""
    import keras
    import models
    from costs import COMPILE

    pooling = runpy.run_path(Path(__file__).parents[1] / "examples/slow_pooling.py")["SlowPooling"]
    stack = [keras.layers.Conv2D(16, 3, padding="same"), pooling(name="slow_pool")]
    stack += [keras.layers.Flatten(), keras.layers.Dense(width, name="large_dense")]
    model, x = models.classifier((128, 32, 32, 3), *stack)
    model.compile("sgd", "sparse_categorical_crossentropy", **COMPILE[execution])
    layerclock.instrument(model, costs=True)
    model.fit(models.repeated(x, [0] * len(x)), steps_per_epoch=30, shuffle=False, verbose=0)
    profile = layerclock.report(model)
    rows = profile.to_dataframe().set_index("path")
    rows["total_s"] = rows.forward_median_s + rows.backward_median_s
    print(
        f"Dense({width}), {execution}", rows[["total_s", "lost_s", "efficiency", "bound"]], sep="\n"
    )
    return re.search(r"Most to gain: (\w+)", str(profile))[1]


def on_tensorflow():
    from overhead import Runner

    for name, execution, steps in [("mlp", "graph", 30), ("cnn", "graph", 4), ("cnn", "xla", 4)]:
        runners = {x: Runner(name, execution, 1, costs=costs) for x, costs in CONTENDERS.items()}
        compare(
            f"{name} {execution}", lambda x, r=runners, n=steps: r[x].seconds_a_step("train", n)
        )
    firsts = {(x, n): most_to_gain(x, n) for x in ("graph", "xla") for n in (2000, 2048)}
    print(firsts)
    return set(firsts.values()) == {"slow_pool"}


def memory_error(name):
    """Against PyTorch's allocator, as the forward pass of the third step ends."""
    import torch
    import torchvision

    with torch.profiler.profile(profile_memory=True) as profiler:
        model, size = torchvision.models.get_model(name), 224 if name.startswith("vit") else 96
        images, optimizer = torch.randn(4, 3, size, size), torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            loss = torch.nn.functional.cross_entropy(model(images), torch.arange(4))
            if step < 2:
                loss.backward()
                optimizer.step()
    held = sum(each.self_cpu_memory_usage for each in profiler.events())
    del loss
    layerclock.instrument(model, costs=True)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        torch.nn.functional.cross_entropy(model(images), torch.arange(4)).backward()
        optimizer.step()
    scalars = layerclock.report(model).scalars()
    counted = sum(size for key, size in scalars.items() if key.startswith("layerclock/memory/"))
    print(f"{name}: {counted / 1e6:.1f} MB counted, {held / 1e6:.1f} MB held")
    return abs(counted / held - 1)


def on_pytorch():
    import pytorch
    import torch

    torch.set_num_threads(1)
    for build, steps in [(pytorch.tiny, 30), (pytorch.transformer, 6)]:
        trainer = pytorch.trainer_of(build)
        compare(
            build.__name__,
            lambda x, t=trainer, n=steps: t.seconds("layerclock", n, 3, costs=CONTENDERS[x]),
        )
    names = ("resnet18", "mobilenet_v2", "convnext_tiny", "vit_b_32")
    return max(map(memory_error, names)) <= MOST_MEMORY_ERROR


def on_jax():
    from jax_training import Trainer
    from on_jax import MODELS

    for name, steps in [("transformer", 2), ("tiny transformer", 50)]:
        trainers = {x: Trainer(*MODELS[name], costs=costs) for x, costs in CONTENDERS.items()}
        compare(name, lambda x, t=trainers, n=steps: t[x].seconds(n))
    return True


if __name__ == "__main__":
    parts = {"tensorflow": on_tensorflow, "pytorch": on_pytorch, "jax": on_jax}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    turns.keep_freed_memory()
    sys.exit(not parts[sys.argv[1]]())
