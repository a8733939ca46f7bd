"""Say whose ops one of Inductor's kernels holds, and how much each weighs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from layerclock._frameworks.torch.compiled import private_inductor
from layerclock._frameworks.torch.compiled.labels import Label, is_product, label_of
from layerclock._runtime.kernels import Op


def ops_of(origins: Sequence[Any], may_hold_product: bool) -> list[Op]:
    """One entry for each group's products and one for its other ops.

    Inductor also names a product as an origin of the kernel that prepares its input.
    """
    nodes = [node for node in origins if node.op == "call_function"] or list(origins)
    nodes = [node for node in nodes if not private_inductor.is_view(node)] or nodes
    if not may_hold_product:
        nodes = [node for node in nodes if not is_product(node)] or nodes
    sizes: Counter[tuple[int | None, bool]] = Counter()
    for node in nodes:
        label, size = owner_of(node), _bytes_of(node)
        for group in label.groups if label else (None,):
            sizes[group, may_hold_product and is_product(node)] += size
        for group in label.passengers if label else ():
            sizes[group, False] += 2 * _size_of(node.meta.get("val"))
    # Products that share a kernel also share a dimension, so their work goes with their size.
    ops = (Op(group, size, max(size, 1) * is_heavy) for (group, is_heavy), size in sizes.items())
    return sorted(ops, key=lambda op: (op.group or -1, op.flops))


def owner_of(node: Any) -> Label | None:
    """As in eager mode, a sum of gradients is charged with the last of them to be worked out.

    Storing a result in a buffer of the model is charged with that result, and a copy of a weight
    in another layout with the ops that use the weight.
    """
    if node.op == "placeholder":
        users = {label_of(user) for user in node.users if user.op != "output"}
        return users.pop() if len(users) == 1 else None
    while not (label := label_of(node)) and private_inductor.finishes_its_input(node):
        node = max(node.all_input_nodes)  # nodes compare by their place in the graph
    return label


def _bytes_of(node: Any) -> int:
    return sum(_size_of(each.meta.get("val")) for each in (node, *node.all_input_nodes))


def _size_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size_of, value))
    if not isinstance(value, torch.Tensor):
        return 0
    return int(math.prod(map(private_inductor.size_hint, value.shape)) * value.dtype.itemsize)
