"""The places that a step visits. Each is worked out once, as steps repeat themselves."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from layerclock._model.records import Payer, Phase, Shape
from layerclock._runtime.layer_tree import LayerNode
from layerclock._runtime.session import Recording


class Spot:
    """A site, with the way on from it."""

    __slots__ = ("_next", "_recording", "branch", "caller", "entering", "payer", "staying")

    def __init__(
        self,
        recording: Recording,
        payer: Payer,
        caller: LayerNode | None = None,
        branch: LayerNode | None = None,
    ) -> None:
        self._recording, self.payer = recording, payer
        self.caller = caller  # the innermost module under way, timed or not
        self.branch = branch or caller  # the same, or a region within it
        self._next: dict[Hashable, Spot] = {}
        is_row = bool(payer.layers and self.branch and self.branch.timed and not payer.backward)
        self.staying = self._stamp(payer)
        self.entering = self._stamp(payer._replace(starts_call=is_row))

    def known_way(self, module: Any) -> Spot | None:
        spot = self._next.get(id(module))
        return spot if spot and spot.caller.layer() is module else None  # type: ignore[union-attr]

    def in_module(self, module: Any) -> Spot | None:
        """None for a module that the model does not hold."""
        spot = self.known_way(module)
        if spot is None and (spot := self._work_out(module)):
            self._next[id(module)] = spot
        return spot

    def in_region(self, name: str) -> Spot:
        if (key := ("region", name)) not in self._next:
            tree = self._recording.tree
            region = tree.region(name, self.branch or tree.root)
            payer = self.payer._replace(layers=(*self.payer.layers, region.number))
            self._next.setdefault(key, Spot(self._recording, payer, self.caller, region))
        return self._next[key]

    def in_phase(self, phase: Phase) -> Spot:
        """What a module does itself, such as calling a loss, stays its own."""
        if self.caller is not None:
            return self
        return self._next.get(phase) or self._beside(phase, phase, phase == "backward")

    def mirrored(self) -> Spot:
        """Where the gradients of this spot's work go. Those of the loss are the loss's."""
        phase: Phase = "loss" if self.payer.phase == "loss" else "backward"
        return self._next.get(None) or self._beside(None, phase, True)

    def starting_with(self, batch_shape: Shape | None) -> tuple[int, int, int]:
        return self._stamp(self.payer._replace(batch_shape=batch_shape))

    def _stamp(self, payer: Payer) -> tuple[int, int, int]:
        journal = self._recording.journal
        return journal.channel, journal.number(payer), 0

    def _beside(self, key: Hashable, phase: Phase, backward: bool) -> Spot:
        payer = self.payer._replace(phase=phase, backward=backward)
        return self._next.setdefault(key, Spot(self._recording, payer, self.caller, self.branch))

    def _work_out(self, module: Any) -> Spot | None:
        tree = self._recording.tree
        caller = self.caller or tree.root
        branch = None if caller.is_leaf else tree.find(module, caller)
        if branch is None:
            return None
        backward, layers = self.payer.backward, self.payer.layers
        if backward and caller not in branch.ancestors():  # a checkpoint recomputes it from afar
            caller, layers = tree.root, ()
        if self.branch is not self.caller and self.branch is not None:
            self.branch.caveat = "includes the layers that are called in it"
        reached = (each.number for each in branch.reached_from(caller) if each.timed)
        layers += tuple(number for number in reached if number not in layers)
        payer = Payer("backward" if backward else "forward", layers, backward, in_model=True)
        return Spot(self._recording, payer, branch)
