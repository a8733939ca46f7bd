"""PyTorch: overhead beside torch.profiler, and how much of the backward pass has a layer.

Usage: python benchmarks/pytorch.py [compiled], where the word asks for the overhead under
torch.compile instead. It uses a GPU if there is one. Run it on a quiet machine.
"""

import multiprocessing
import sys
from functools import partial

import torch
import torchvision
import turns
from torch import nn
from torch_training import Trainer

import layerclock

LEAST_ATTRIBUTED = 0.95
SECONDS = 90
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = (256, 3, 224, 224) if DEVICE == "cuda" else (9, 3, 64, 64)


def tiny():
    """305 modules of some microseconds each, as a step on a GPU that is bound by its launches."""
    pairs = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(100)]
    blocks = (nn.Sequential(*pairs[n::4]) for n in range(4))
    return nn.Sequential(*blocks), torch.randn(4, 8), torch.randint(8, (4,))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 24)
    return encoder, torch.randn(4, 16, 64), torch.randint(16, (4, 64))


def wide_transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(8, 64, 256), torch.randint(64, (8, 256))


def resnet():
    model = torchvision.models.resnet18(num_classes=10)
    return model, torch.randn(BATCH), torch.randint(10, BATCH[:1])


def trainer_of(build):
    with torch.device(DEVICE):
        return Trainer(*build())


def overhead(build, steps, **settings):
    """A turn is long enough to include reading the records.

    The profiler has rounds of its own, as freeing its events slows whoever comes next.
    """
    turn = partial(trainer_of(build).seconds, steps=steps, warm_up=2, **settings)
    print(build.__name__, settings or "")
    turns.compare(turn, ["control", "layerclock"], SECONDS)
    turns.compare(turn, ["torch.profiler"], 0)


def take_turns(build, contender, steps, pipe):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    trainer = trainer_of(build)
    trainer.model.compile()
    if contender == "layerclock":
        layerclock.instrument(trainer.model)
    while pipe.recv():
        start = trainer.now()
        trainer.train(steps)
        pipe.send((trainer.now() - start) / steps)


def compiled_overhead(build, steps):
    """Each contender has a process, as `instrument` and `remove` have the model compiled again."""
    context, pipes = multiprocessing.get_context("spawn"), {}

    def turn(contender):
        pipes[contender].send(True)
        return pipes[contender].recv()

    for each in ("untouched", "control", "layerclock"):
        pipes[each], theirs = context.Pipe()
        context.Process(target=take_turns, args=(build, each, steps, theirs)).start()
        theirs.close()
        turn(each)  # it compiles
    print(build.__name__, "under torch.compile")
    turns.compare(turn, ["control", "layerclock"], SECONDS)
    for pipe in pipes.values():
        pipe.send(False)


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
    torch.set_num_threads(1)
    if sys.argv[1:] == ["compiled"]:
        compiled_overhead(wide_transformer, 3)
        sys.exit()
    overhead(tiny, 100)
    overhead(tiny, 100, every=100)
    overhead(transformer, 10)
    overhead(resnet, 3)
    sys.exit(attributed(trainer_of(resnet)) < LEAST_ATTRIBUTED)
