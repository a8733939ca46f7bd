"""The instrumented models, and what a place in the program means to each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from layerclock._errors import log
from layerclock._results.journal import Journal
from layerclock._results.selection import Selection
from layerclock._results.sites import MODES, Phase, Signal, Site
from layerclock._tensorflow.frames import Frame, Kind, Place
from layerclock._tensorflow.layer_tree import Branch, LayerTree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Standing(NamedTuple):
    """A place, as one model sees it."""

    owner: Frame  # the run or, in the user's own loop, the outermost call of the model
    step: Frame | None
    phase: Phase
    layers: tuple[int, ...]
    caller: Branch | None  # the innermost of the model's layers, timed or not
    innermost: Frame  # the last frame that mattered
    sealed: bool  # whatever is called from here is this place's own work


class Session:
    """One model, from `instrument` to `remove`. It does not keep the model alive."""

    def __init__(self, model: Any, selection: Selection) -> None:
        self.selection = selection
        self.tree = LayerTree(model, selection)
        self.journal = Journal()
        self.stopped = False
        self.replaced_step_functions = False
        self.has_seeded_ops = False

    def complain(self, message: str) -> None:
        """Say something once now, and again in every report."""
        if message not in self.journal.notices:
            self.journal.notice(message)
            log.warning("layerclock: %s", message)

    def locate(self, place: Place) -> Standing | None:
        """None if `place` lies outside this model's steps."""
        model = self.tree.root.layer()
        owner = step = innermost = caller = None
        phase: Phase = "other"
        layers: list[int] = []
        sealed = False
        for frame in place:
            subject = frame.subject() if frame.subject else None
            if frame.kind is Kind.PHASE:
                if caller is None:
                    phase = frame.phase
                elif phase == "forward" and frame.phase == "backward":
                    sealed = True  # a gradient taken inside a layer is its forward work
                    break
            elif frame.kind is Kind.RUN:
                if subject is model and owner is None:
                    owner = frame
            elif frame.kind is Kind.STEP:
                if subject is model and owner and owner.kind is Kind.RUN and step is None:
                    step = innermost = frame
            elif subject is not None and (owner or subject is model):
                above = caller or self.tree.root
                branch = self.tree.find(subject, above)
                if branch is None:
                    continue
                if caller is None:
                    phase = "backward" if frame.backward else "forward"
                layers += [b.number for b in _between(above, branch) if b.number not in layers]
                owner, caller, innermost = owner or frame, branch, frame
                if sealed := branch.is_leaf:
                    break
        if owner is None:
            return None
        return Standing(owner, step, phase, tuple(layers), caller, innermost or owner, sealed)

    def stamps(
        self, old: Standing | None, new: Standing | None, entered: Frame | None, failed: bool
    ) -> list[int]:
        """The (channel, site, tag) triples that record a move, flattened."""
        stamps = _signals(old, new, entered, failed)
        if new is not None:
            site = _site(new, entered)
            moved = old is None or (old.phase, old.layers) != (new.phase, new.layers)
            if stamps or moved or site.starts_call or site.batch_shape is not None:
                stamps.append((self.journal.number(site), 0))
        return [int(number) for stamp in stamps for number in (self.journal.channel, *stamp)]


def _between(caller: Branch, branch: Branch) -> list[Branch]:
    """The timed ones among `branch` and the containers through which `caller` reached it."""
    chain = [branch]
    for above in branch.ancestors():
        if above is caller:
            return [each for each in reversed(chain) if each.timed]
        chain.append(above)
    return [branch] if branch.timed else []


def _site(standing: Standing, entered: Frame | None) -> Site:
    if entered is not standing.innermost:
        return Site(standing.phase, standing.layers)
    caller = standing.caller
    starts_call = caller is not None and caller.timed and standing.phase == "forward"
    starts_step = entered is standing.owner or entered is standing.step
    batch_shape = standing.innermost.input_shape if starts_step else None
    return Site(standing.phase, standing.layers, starts_call, batch_shape)


def _signals(
    old: Standing | None, new: Standing | None, entered: Frame | None, failed: bool
) -> list[tuple[int, int]]:
    same_owner = old is not None and new is not None and old.owner.serial == new.owner.serial
    signals: list[tuple[int, int]] = []
    if old is not None:
        left_step = old.step is not None and (new is None or new.step is not old.step)
        if failed and (left_step or not same_owner):
            return [(Signal.ABORT, 0)]
        if left_step:
            signals.append((Signal.STEP_END, MODES.index(old.owner.mode)))
        if not same_owner:
            signals.append((Signal.RUN_END if old.owner.kind is Kind.RUN else Signal.CALL_PAUSE, 0))
    if new is not None and not same_owner:
        if new.owner.kind is Kind.RUN:
            signals.append((Signal.RUN_BEGIN, MODES.index(new.owner.mode)))
        else:
            signal = Signal.CALL_BEGIN if entered is new.owner else Signal.CALL_RESUME
            signals.append((signal, new.owner.serial % 2**31))
    return signals


# By the id of the model, since a layer need not be hashable.
sessions: dict[int, Session] = {}

Standings: TypeAlias = dict[Session, Standing]


def locate(place: Place) -> Standings:
    """Where `place` lies in each model that it concerns."""
    standings: Standings = {}
    for frame in place:
        session = sessions.get(id(frame.subject())) if frame.subject else None
        if session is None or session.stopped or session in standings:
            continue
        if standing := session.locate(place):
            standings[session] = standing
    return standings


def stamps_for_move(
    old: Standings, new: Standings, entered: Frame | None = None, failed: bool = False
) -> list[int]:
    return [
        number
        for session in old | new
        for number in session.stamps(old.get(session), new.get(session), entered, failed)
    ]


def note_output(standings: Standings, frame: Frame) -> None:
    for standing in standings.values():
        if standing.innermost is frame and standing.caller and frame.output_shape is not None:
            standing.caller.saw_output(frame.output_shape)


def guarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """For bookkeeping that runs inside the user's training: a fault stops timing, not training."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            log.debug("layerclock: internal error", exc_info=True)
            for session in list(sessions.values()):
                if not session.stopped:
                    session.stopped = True
                    session.complain(
                        f"Timing stopped after an internal error ({error!r}). Training is not "
                        "affected. Call instrument() again to resume."
                    )
            return None

    return call
