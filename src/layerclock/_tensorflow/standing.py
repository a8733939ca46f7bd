"""What a place in the program means to one model."""

from __future__ import annotations

from dataclasses import dataclass

from layerclock._results.layer_tree import Branch, LayerTree
from layerclock._results.sites import Phase, Site
from layerclock._tensorflow.frames import Frame, Kind, Place


@dataclass(slots=True)
class Standing:
    """Which step a place belongs to, and who pays for the time spent there."""

    # A run, a group or, in the user's own loop, the outermost call of the model or a region.
    owner: Frame | None = None
    step: Frame | None = None  # within a run or a group
    phase: Phase = "other"
    backward: bool = False
    layers: tuple[int, ...] = ()  # the timed ones, and regions
    caller: Branch | None = None  # the innermost of the model's layers, timed or not
    branch: Branch | None = None  # the same, or a region or a stage within it
    call: Frame | None = None  # that of `caller`
    innermost: Frame | None = None  # the last frame that started a step, a layer or a row
    sealed: bool = False  # whatever is called from here is this place's own work

    @property
    def payer(self) -> Site:
        return Site(self.phase, self.layers, self.backward, self.caller is not None)

    @property
    def in_step(self) -> bool:
        return self.owner is not None and self.owner.kind is not Kind.REGION


def standing_in(tree: LayerTree, replica: int, place: Place) -> Standing | None:
    """None if `place` lies outside the steps of this model on this replica."""
    model = tree.root.layer()
    standing = Standing()
    for frame in place:
        subject = frame.subject() if frame.subject else None
        if frame.kind is Kind.LAYER:
            if subject is model or (subject is not None and standing.in_step):
                _enter_layer(standing, frame, tree)
        elif frame.kind is Kind.PHASE:
            _enter_phase(standing, frame.phase)
        elif frame.kind is Kind.REGION:
            _enter_region(standing, frame, tree)
            standing.owner = standing.owner or (frame if subject is model else None)
        elif frame.kind is Kind.STAGE:
            _enter_stage(standing, frame, tree)
        elif frame.kind is Kind.VECTORISED:
            standing.sealed = True
        elif frame.kind is Kind.UNTIMED:
            continue
        elif frame.kind is Kind.REPLICA:
            standing.sealed = frame.replica != replica
        elif not frame.backward and (subject is model or frame.kind is Kind.GROUP):
            _enter_step(standing, frame)
        if standing.sealed:
            break
    return standing if standing.owner else None


def _enter_step(standing: Standing, frame: Frame) -> None:
    if frame.kind is not Kind.STEP and not standing.in_step:
        standing.owner = frame
    if standing.step is None and standing.owner is not None:
        in_run = frame.kind is Kind.STEP and standing.owner.kind is Kind.RUN
        if in_run or (frame.kind is Kind.GROUP and standing.owner is frame):
            standing.step = standing.innermost = frame


def _enter_phase(standing: Standing, phase: Phase) -> None:
    if phase == "reduce":  # waiting for other replicas is no layer's cost
        standing.phase, standing.layers, standing.sealed = phase, (), True
    elif phase == "data" and not (
        standing.backward or (standing.caller and standing.caller.parent)
    ):
        standing.phase = phase  # the model's own call and the loss convert their NumPy arguments
    elif standing.caller is not None:
        # A gradient that a layer takes inside its call is part of its forward pass.
        standing.sealed = phase == "backward" and not standing.backward
    else:
        standing.backward |= phase == "backward"
        if standing.phase in ("other", "backward"):
            standing.phase = phase


def _enter_layer(standing: Standing, frame: Frame, tree: LayerTree) -> None:
    caller = standing.caller or tree.root
    branch = tree.find(frame.subject and frame.subject(), caller)
    if branch is None:
        return
    if standing.caller is None:
        standing.backward = frame.backward or frame.recomputed
        standing.phase = "backward" if standing.backward else "forward"
    if not standing.in_step:
        standing.owner = frame
    if standing.branch is not None and standing.branch is not standing.caller:
        standing.branch.caveat = "includes the layers that are called in it"
    reached = (each.number for each in branch.reached_from(caller) if each.timed)
    standing.layers += tuple(number for number in reached if number not in standing.layers)
    standing.caller = standing.branch = branch
    standing.call = standing.innermost = frame
    standing.sealed = branch.is_leaf


def _enter_region(standing: Standing, frame: Frame, tree: LayerTree) -> None:
    standing.branch = tree.region(frame.name, standing.branch or tree.root)
    standing.layers += (standing.branch.number,)
    standing.innermost = frame


def _enter_stage(standing: Standing, frame: Frame, tree: LayerTree) -> None:
    """A stage is a region that is timed only if its layer is."""
    if standing.caller is None or not (standing.caller.timed or standing.caller is tree.root):
        return
    if standing.branch and standing.innermost and standing.innermost.kind is Kind.STAGE:
        # A traced function does not know of the stage in which it is called, and ends that now.
        standing.branch, standing.layers = standing.branch.parent, standing.layers[:-1]
    _enter_region(standing, frame, tree)
