"""An optimizer's step for `layerclock.ops`. It updates copies, so nothing has to be put back."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable
from typing import Any

import torch

from layerclock._errors import LayerclockError, gist
from layerclock._frameworks.torch import anatomy, private_torch


def update_of(model: Any, notes: dict[str, None]) -> Callable[[], None]:
    """With the optimizers that the program has made for the model."""
    weights = {id(each): each for each in anatomy.weights_of(model) if each.requires_grad}
    if not weights:
        raise LayerclockError("This model has no weights to train, so it has no optimizer phase.")
    if optimizers := _optimizers_of(set(weights)):
        names = " and ".join(type(each).__name__ for each in optimizers)
        notes[f"The optimizer is a copy of this program's {names}."] = None
    else:
        optimizers = [torch.optim.AdamW(weights.values())]
        notes["The optimizer is a stand-in, AdamW, as none has this model's weights."] = None
    copies = list(map(_copy_of, optimizers))
    pairs = list(zip(_weights_in(*optimizers), _weights_in(*copies), strict=True))

    def update() -> None:
        for weight, its_copy in pairs:
            its_copy.grad = weight.grad if id(weight) in weights else None
        for each in copies:
            try:
                each.step()
            except TypeError as error:  # as LBFGS, which needs a closure
                raise LayerclockError(
                    f"{type(each).__name__} cannot take a step by itself ({gist(error)})."
                ) from error

    return update


def _optimizers_of(weights: set[int]) -> list[Any]:
    """A module does not know its optimizer. Of several for one weight, one in use comes first."""
    found = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), torch.optim.Optimizer) and private_torch.has_step_hooks(each)
    ]
    chosen, left = [], set(weights)
    for each in sorted(found, key=lambda each: not vars(each).get("state")):
        if (own := weights.intersection(map(id, _weights_in(each)))) and own <= left:
            chosen.append(each)
            left -= own
    return chosen


def _weights_in(*optimizers: Any) -> list[Any]:
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return [weight for group in groups for weight in group["params"]]


def _copy_of(optimizer: Any) -> Any:
    """`deepcopy` drops a subclass's attributes. A scheduler's `step` would step the original."""
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}
    made = object.__new__(type(optimizer))
    vars(made).update({name: {} if name.endswith("_hooks") else x for name, x in own.items()})
    vars(made).update(copy.deepcopy(vars(made), {id(optimizer): made}))
    return made
