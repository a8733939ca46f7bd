"""The label that says whose an op is. It follows the op to its gradient and through the compiler.

A label holds the numbers of groups in the graph's `Outline`, and no name of a model. So a labelled
program suits any model whose graph has the same labels.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from layerclock._runtime.registry import guarded

_KEY = "layerclock"
_PRODUCT = re.compile(r"(^|_)([a-z]*mm|addmv|mv|convolution|linear|attention|rnn)(_|$)")


class Label(NamedTuple):
    groups: tuple[int, ...]  # several if the compiler has merged their products into one op
    passengers: tuple[int, ...] = ()  # those whose other ops it has merged into that product


def label_of(node: Any) -> Label | None:
    found = node.meta.get("custom", {}).get(_KEY)
    return Label(*found) if found else None


def set_label(node: Any, label: Label | None) -> None:
    """Nodes share their "custom" dict, which holds what `torch.fx.traceback.annotate` adds."""
    if label or label_of(node):
        node.meta["custom"] = node.meta.get("custom", {}) | {_KEY: label and tuple(label)}


def all_nodes(module: Any) -> Iterator[Any]:
    """Those of a graph and of its subgraphs."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            yield from each.graph.nodes


def cache_key(module: Any) -> str | None:
    """What tells a marked program from the untouched one, and from one with other markers."""
    labels = [label_of(node) for node in all_nodes(module)]
    return hashlib.sha256(_own_source() + str(labels).encode()).hexdigest() if any(labels) else None


@cache
def _own_source() -> bytes:
    """Another release of layerclock may write other markers."""
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def name_of(node: Any) -> str:
    """Such as "addmm"."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_product(node: Any) -> bool:
    """A matrix product, a convolution or attention, or the gradient of one."""
    return node.op == "call_function" and bool(_PRODUCT.search(name_of(node)))


@guarded
def before_replacing(matched: Sequence[Any]) -> Callable[[], None] | None:
    """The compiler is about to replace these ops. Return what to call once it has.

    The new ops get the label of the last or none, so a product would be charged to whoever adds to
    its result.
    """
    labels = {node: label for node in matched if (label := label_of(node))}
    if groups := {group for node in labels if is_product(node) for group in labels[node].groups}:
        others = {group for label in labels.values() for part in label for group in part} - groups
        labels = dict.fromkeys(matched, Label(tuple(sorted(groups)), tuple(sorted(others))))
        for node, label in labels.items():
            set_label(node, label)
    if len(common := set(labels.values())) != 1:
        return None
    graph = matched[0].graph
    old = set(graph.nodes)

    @guarded
    def label_new_ops() -> None:
        for node in graph.nodes:
            if node not in old and not label_of(node):
                set_label(node, *common)

    return label_new_ops
