"""Decide which layers and phase are charged inside each scope. This is the one rule for that."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from layerclock import _core
from layerclock._analysis.journal import Journal
from layerclock._model.records import Payer, Phase, Shape
from layerclock._runtime.layer_node import LayerNode
from layerclock._runtime.layer_tree import LayerTree

# A phase that starts inside one of these takes over. Inside any other, the outer one pays.
_YIELDING_PHASES = ("other", "backward", "optimizer")


class Attribution:
    """A node of one model's call tree. It caches its children, since steps repeat their calls.

    Each `in_` method returns the node for that scope, or this one if the scope changes nothing.
    """

    def __init__(self, tree: LayerTree, journal: Journal, payer: Payer) -> None:
        self.tree, self._journal = tree, journal
        self.payer = payer
        self.caller: LayerNode | None = None  # the innermost of the model's layers, timed or not
        self.row: LayerNode | None = None  # the same, or a region or a stage within it
        self.sealed = False  # whatever is called from here is this node's own work
        self.stamp = self._stamp_of(payer)
        self.native: _core.CallNode | None = None  # where a framework repeats moves in C++
        self._parent: Attribution | None = None
        self._entered_by: Callable[[Attribution], Attribution] = lambda same: same
        self._is_stage = self._is_whole = False
        self._children: dict[Hashable, Attribution] = {}

    def in_layer(self, layer: Any) -> Attribution:
        """A layer that the model does not hold is its caller's work."""
        node = None if self.sealed else self.tree.find(layer, self.caller or self.tree.root)
        return self if node is None else self._in_node(node)

    def in_layer_on_demand(self, layer: Any) -> Attribution:
        """The gradient that set off a recomputation does not pay for its neighbours."""
        node = self.tree.node_of(layer)
        if self.sealed or node is None or self.caller in (None, *node.ancestors()):
            return self.in_layer(layer)
        return self._lineage()[-1].in_phase("backward").in_layer(layer)

    def in_region(self, name: str) -> Attribution:
        return self if self.sealed else self._in_row(self.tree.region(name, self.row))

    def in_stage(self, name: str) -> Attribution:
        """A stage is a region that ends the stage before it, and is timed only if its layer is."""
        if self.caller is None or not (self.caller.timed or self.caller is self.tree.root):
            return self
        outer = self._parent if self._is_stage and self._parent else self
        return self if self.sealed else outer._in_row(self.tree.region(name, outer.row), True)

    def in_phase(self, phase: Phase) -> Attribution:
        if phase not in self._children:
            self._children.setdefault(phase, self._with_phase(phase))
        return self._children[phase]

    def in_update(self, node: LayerNode | None) -> Attribution:
        """The optimizer works on the weights that this layer holds itself."""
        if node is None or self.payer.phase != "optimizer":
            return self
        if (key := (node, "update")) not in self._children:
            rows = tuple(each.number for each in (node, *node.ancestors()) if each.timed)[::-1]
            child = self._child(lambda outer: outer.in_update(node), updates=rows)
            self._children.setdefault(key, child)
        return self._children[key]

    def as_a_whole(self, runs_model: bool = False) -> Attribution:
        """For code whose parts cannot be told apart. The model's own call may be one of those."""
        if (key := (None, runs_model)) not in self._children:
            in_model = runs_model or self.payer.in_model
            child = self._child(lambda outer: outer.as_a_whole(runs_model), in_model=in_model)
            child.sealed = child._is_whole = True
            self._children.setdefault(key, child)
        return self._children[key]

    def mirrored(self, start: Attribution) -> Attribution:
        """Who pays for the gradients of this node's work, in a backward pass begun at `start`.

        That is the same scopes, entered again from there.
        """
        if start not in self._children:
            mirror = start
            if self._parent and not start.sealed and self not in start._lineage():
                mirror = self._entered_by(self._parent.mirrored(start))
            self._children.setdefault(start, mirror)
        return self._children[start]

    def stamp_on_entry(self, is_call: bool, batch_shape: Shape | None) -> tuple[int, int, int]:
        """The first stamp of a scope also counts a row's call, and gives the shape of a batch."""
        starts_call = is_call and bool(self.row and self.row.timed) and not self.payer.backward
        return self._stamp_of(self.payer._replace(starts_call=starts_call, batch_shape=batch_shape))

    def _in_node(self, node: LayerNode) -> Attribution:
        if self.sealed:
            return self
        if known := self._children.get((node, node.is_leaf)):
            return known
        if self.row is not None and self.row is not self.caller:
            self.row.caveat = "includes the layers that are called in it"
        payer = self.payer
        reached = (each for each in node.reached_from(self.caller or self.tree.root) if each.timed)
        layers = (*payer.layers, *(n.number for n in reached if n.number not in payer.layers))
        phase = payer.phase if self._is_in_layer else payer.layers_pass
        child = self._child(
            lambda outer: outer._in_node(node), phase=phase, layers=layers, in_model=True
        )
        child.caller, child.row, child.sealed = node, node, node.is_leaf
        return self._children.setdefault((node, node.is_leaf), child)

    @property
    def _is_in_layer(self) -> bool:
        """In one of the model's layers, and not just in its own code."""
        return self.caller is not None and self.caller.parent is not None

    def _in_row(self, row: LayerNode, is_stage: bool = False) -> Attribution:
        if (row, is_stage) not in self._children:
            layers = (*self.payer.layers, row.number)
            child = self._child(lambda outer: outer._in_row(row, is_stage), layers=layers)
            child.row, child._is_stage = row, is_stage
            self._children.setdefault((row, is_stage), child)
        return self._children[row, is_stage]

    def _with_phase(self, phase: Phase) -> Attribution:
        payer, changes, seals = self.payer, dict[str, Any](), False
        if phase == "optimizer" and self.caller and not self._is_whole:  # as from a gradient hook
            return next(each for each in self._lineage() if not each.caller).in_phase(phase)
        if self.sealed:
            return self
        if phase == "reduce":  # waiting for other replicas is no layer's cost
            changes, seals = {"phase": phase, "layers": (), "updates": ()}, True
        elif phase == "data" and not (payer.backward or self._is_in_layer):
            changes = {"phase": phase}  # the model's own call and the loss convert NumPy arguments
        elif phase in ("loss", "metrics") and self.caller and not self._is_in_layer:
            changes = {"phase": phase}  # a model may work out its own loss
        elif self.caller is not None:
            # What a layer does itself stays its own, even a gradient that it takes in its call.
            seals = phase == "backward" and not payer.backward
        else:
            takes_over = payer.phase in _YIELDING_PHASES or phase == "optimizer"
            changes = {"backward": payer.backward or phase == "backward"}
            changes["phase"] = phase if takes_over else payer.phase
        if not seals and payer._replace(**changes) == payer:
            return self
        child = self._child(lambda outer: outer.in_phase(phase), **changes)
        child.sealed, child._is_whole = seals, phase == "reduce"
        return child

    def _child(self, entered_by: Callable[[Any], Attribution], **changes: Any) -> Attribution:
        child = Attribution(self.tree, self._journal, self.payer._replace(**changes))
        child.caller, child.row = self.caller, self.row
        child._parent, child._entered_by = self, entered_by
        return child

    def _lineage(self) -> list[Attribution]:
        """This node and its ancestors, the root last."""
        return [self, *(self._parent._lineage() if self._parent else ())]

    def _stamp_of(self, payer: Payer) -> tuple[int, int, int]:
        return self._journal.channel, self._journal.number(payer), 0
