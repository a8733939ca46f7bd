"""What a place in the program means to one model."""

from __future__ import annotations

from dataclasses import dataclass

from layerclock._frameworks.tensorflow.hooks.frames import Kind, Scope, Stack
from layerclock._model.records import Payer, Phase
from layerclock._runtime.layer_tree import LayerNode, LayerTree


@dataclass(slots=True)
class Standing:
    """Which step a place belongs to, and who pays for the time spent there."""

    # A run, a group or, in the user's own loop, the outermost call of the model or a region.
    owner: Scope | None = None
    step: Scope | None = None  # within a run or a group
    phase: Phase = "other"
    backward: bool = False
    layers: tuple[int, ...] = ()  # the timed ones, and regions
    caller: LayerNode | None = None  # the innermost of the model's layers, timed or not
    branch: LayerNode | None = None  # the same, or a region or a stage within it
    call: Scope | None = None  # that of `caller`
    innermost: Scope | None = None  # the last frame that started a step, a layer or a row
    sealed: bool = False  # whatever is called from here is this place's own work

    @property
    def payer(self) -> Payer:
        return Payer(self.phase, self.layers, self.backward, self.caller is not None)

    @property
    def in_step(self) -> bool:
        return self.owner is not None and self.owner.kind is not Kind.REGION


def standing_in(tree: LayerTree, replica: int, stack: Stack) -> Standing | None:
    """None if `place` lies outside the steps of this model on this replica."""
    model = tree.root.layer()
    position = Standing()
    for scope in stack:
        subject = scope.subject() if scope.subject else None
        if scope.kind is Kind.LAYER:
            if subject is model or (subject is not None and position.in_step):
                _enter_layer(position, scope, tree)
        elif scope.kind is Kind.PHASE:
            _enter_phase(position, scope.phase)
        elif scope.kind is Kind.REGION:
            _enter_region(position, scope, tree)
            position.owner = position.owner or (scope if subject is model else None)
        elif scope.kind is Kind.STAGE:
            _enter_stage(position, scope, tree)
        elif scope.kind is Kind.VECTORISED:
            position.sealed = True
        elif scope.kind is Kind.UNTIMED:
            continue
        elif scope.kind is Kind.REPLICA:
            position.sealed = scope.replica != replica
        elif not scope.backward and (subject is model or scope.kind is Kind.STEP_BLOCK):
            _enter_step(position, scope)
        if position.sealed:
            break
    return position if position.owner else None


def _enter_step(position: Standing, scope: Scope) -> None:
    if scope.kind is not Kind.STEP and not position.in_step:
        position.owner = scope
    if position.step is None and position.owner is not None:
        in_run = scope.kind is Kind.STEP and position.owner.kind is Kind.RUN
        if in_run or (scope.kind is Kind.STEP_BLOCK and position.owner is scope):
            position.step = position.innermost = scope


def _enter_phase(position: Standing, phase: Phase) -> None:
    if phase == "reduce":  # waiting for other replicas is no layer's cost
        position.phase, position.layers, position.sealed = phase, (), True
    elif phase == "data" and not (
        position.backward or (position.caller and position.caller.parent)
    ):
        position.phase = phase  # the model's own call and the loss convert their NumPy arguments
    elif position.caller is not None:
        # A gradient that a layer takes inside its call is part of its forward pass.
        position.sealed = phase == "backward" and not position.backward
    else:
        position.backward |= phase == "backward"
        if position.phase in ("other", "backward"):
            position.phase = phase


def _enter_layer(position: Standing, scope: Scope, tree: LayerTree) -> None:
    caller = position.caller or tree.root
    branch = tree.find(scope.subject and scope.subject(), caller)
    if branch is None:
        return
    if position.caller is None:
        position.backward = scope.backward or scope.recomputed
        position.phase = "backward" if position.backward else "forward"
    if not position.in_step:
        position.owner = scope
    if position.branch is not None and position.branch is not position.caller:
        position.branch.caveat = "includes the layers that are called in it"
    reached = (each.number for each in branch.reached_from(caller) if each.timed)
    position.layers += tuple(number for number in reached if number not in position.layers)
    position.caller = position.branch = branch
    position.call = position.innermost = scope
    position.sealed = branch.is_leaf


def _enter_region(position: Standing, scope: Scope, tree: LayerTree) -> None:
    position.branch = tree.region(scope.name, position.branch or tree.root)
    position.layers += (position.branch.number,)
    position.innermost = scope


def _enter_stage(position: Standing, scope: Scope, tree: LayerTree) -> None:
    """A stage is a region that is timed only if its layer is."""
    if position.caller is None or not (position.caller.timed or position.caller is tree.root):
        return
    if position.branch and position.innermost and position.innermost.kind is Kind.STAGE:
        # A traced function does not know of the stage in which it is called, and ends that now.
        position.branch, position.layers = position.branch.parent, position.layers[:-1]
    _enter_region(position, scope, tree)
